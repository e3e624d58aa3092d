"""How loud a clip's speech is, and where it starts and ends.

Export, the audit and the listening test share these definitions. A DC offset or a click does not
change any of them. Waves are `(samples,)`, with full scale at 1.
"""

import numpy as np

SPEECH_DB = 30  # speech is the frames within this many dB of the loudest
_MARGIN = 5  # frames that `trim` keeps at each end
_SILENCE = 1e-12  # -120 dB: any less power is a rounding error


def _frames(wave: np.ndarray, rate: int) -> np.ndarray:
    hop = max(rate // 100, 1)
    return wave[: len(wave) // hop * hop].reshape(-1, hop)


def frame_power(wave: np.ndarray, rate: int) -> tuple[np.ndarray, int]:
    """Return the variance of each whole 10 ms frame, and the number of samples in a frame.

    A frame that is over 6 dB above the median of the five around it is a click, and gets that
    median instead.
    """
    hop = (frames := _frames(wave, rate)).shape[1]
    offset = (np.einsum("ij->i", frames).astype(float) / hop) ** 2  # einsum is the quickest sum
    power = np.einsum("ij,ij->i", frames, frames).astype(float) / hop - offset
    power[power < 1e-5 * offset] = 0  # float32's rounding error
    padded = np.concatenate([[0, 0], power, [0, 0]])
    median = np.sort([padded[i : i + len(power)] for i in range(5)], axis=0)[2]
    return np.where(power > 4 * median, median, power), hop


def speech_frames(power: np.ndarray, range_db: float = SPEECH_DB) -> np.ndarray:
    """Return the numbers of the frames within `range_db` of the loudest. Silence has none."""
    return np.flatnonzero(power >= max(power.max(initial=0) / 10 ** (range_db / 10), _SILENCE))


def speech_level(power: np.ndarray) -> float:
    """Return the RMS of the speech without its pauses in dBFS, or -inf for silence.

    >>> tone = 0.1 * np.sin(np.arange(8000) * np.pi / 8)
    >>> round(speech_level(frame_power(np.pad(tone, 8000), 8000)[0]), 1)
    -23.0
    """
    speech = power[speech_frames(power)]
    return float(10 * np.log10(speech.mean())) if len(speech) else -np.inf


def set_level(wave: np.ndarray, rate: int, level_db: float) -> np.ndarray:
    """Return a wave with its speech at `level_db` dBFS and no DC offset. Peaks may pass 1."""
    level = speech_level(frame_power(wave, rate)[0])
    if level == -np.inf:
        return wave
    offset = np.median(_frames(wave, rate).mean(axis=1))
    return (wave - offset) * 10 ** ((level_db - level) / 20)


def trim(wave: np.ndarray, rate: int, trim_db: float) -> np.ndarray:
    """Cut off the ends that are `trim_db` below the loudest frame, but for 50 ms of each."""
    power, hop = frame_power(wave, rate)
    loud = speech_frames(power, abs(trim_db))
    if not len(loud):
        return wave
    return wave[max(loud[0] - _MARGIN, 0) * hop : (loud[-1] + 1 + _MARGIN) * hop]
