"""`segment` keeps speech and nothing else, with one voice in each clip."""

import numpy as np
import pytest
import soundfile

import ttskit as tk
from tests.segmenting import talks
from tests.segmenting.talks import RATE, load

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def turns(data):
    return talks.load_turns(data)


@pytest.fixture(scope="module")
def reading(data):
    return [np.pad(load(path), 2_400) for path in sorted(data.glob("ljspeech/*/wavs/*"))]


def covered(clips, times):
    return ((clips["start"] <= times[:, None]) & (times[:, None] < clips["end"])).any(axis=1)


def test_six_speakers_in_random_turns_are_told_apart(turns, tmp_path):
    truth = talks.make_talk(turns, tmp_path / "talk.wav", seed=0)
    clips = tk.segment(tmp_path / "talk.wav")
    assert set(clips["speaker"]) == {f"speaker_{number}" for number in range(1, 7)}
    score = talks.score_talk(clips, truth)
    assert score["right"] >= 0.95 * len(clips) and score["two"] <= 0.02 * len(clips)
    assert score["kept"] > 0.75
    assert set(tk.segment(tmp_path / "talk.wav", speaker="ann")["speaker"]) == {"ann"}
    assert len(set(tk.segment(tmp_path / "talk.wav", speakers=4)["speaker"])) == 4


def test_a_host_has_one_name_in_all_episodes(turns, tmp_path):
    host, guests = turns[32:40], (turns[:4], turns[24:28])
    truths = [
        talks.make_talk(host[number::2] + guest, tmp_path / f"{number}.wav", seed=number)
        for number, guest in enumerate(guests)
    ]
    pairs = {
        (clip["speaker"], talks.seconds_by_speaker(clip, truths[int(clip["id"][0])])[0][1])
        for clip in tk.segment(tmp_path)
    }
    assert len(pairs) == len(dict(pairs)) == 3 and dict(pairs)["speaker_1"] == host[0][0]


def test_a_meeting_keeps_its_stretches_of_one_voice(data):
    clips, truth = tk.segment(data / "meetings"), {}
    for line in (data / "meetings/debug.development.rttm").read_text("utf-8").splitlines():
        _, name, _, start, seconds, _, _, who, *_ = line.split()
        truth.setdefault(name, []).append((float(start), float(start) + float(seconds), who))
    times, kept, mixed = np.arange(3_000) / 100, [], 0
    for name, turns in truth.items():
        own = clips[[id.startswith(name) for id in clips["id"]]]
        mixed += sum(talks.seconds_by_speaker(clip, turns)[1][0] > 0.7 for clip in own)
        speaking = np.zeros((2, len(times)), bool)
        for start, end, who in turns:
            speaking[int(who == "MEE012")] |= (start <= times) & (times < end)
        for alone in speaking & ~speaking[::-1]:
            for first, stop in np.flatnonzero(np.diff(alone, prepend=0, append=0)).reshape(-1, 2):
                kept += list(covered(own, times[first:stop])) if stop - first >= 200 else []
    assert set(clips["speaker"]) == {"speaker_1", "speaker_2"}
    assert np.mean(kept) >= 0.6 and mixed <= 1


def test_each_single_reader_is_one_speaker(data, turns, tmp_path):
    paths = [path for path in data.glob("recordings/*.mp3") if path.stem != "sintel"]
    for first in range(0, 48, 8):
        paths.append(tmp_path / f"{first}.wav")
        talks.make_talk(turns[first : first + 8], paths[-1], seed=0)
    for path in paths:
        clips = tk.segment(path, text=False)
        assert set(clips["speaker"]) == {""}, path
        assert "two speakers" not in {lost.kind for lost in clips.skipped}, path


def test_a_narrator_in_several_rooms_is_one_speaker(data, reading, tmp_path):
    chapters = [np.concatenate(reading[first : first + 7]) for first in (0, 7, 14)]
    for number, room in enumerate(["hall", "seminar_room"]):
        dry, response = chapters[number], load(data / f"rooms/{room}.wav")
        wet = np.fft.irfft(np.fft.rfft(dry, 2**21) * np.fft.rfft(response, 2**21))[: len(dry)]
        chapters[number] = wet * dry.std() / wet.std()
    (tmp_path / "book").mkdir()
    for number, wave in enumerate(chapters):
        soundfile.write(tmp_path / f"book/{number}.wav", wave, RATE, "FLOAT")
    soundfile.write(tmp_path / "whole.wav", np.concatenate(chapters), RATE, "FLOAT")
    for path in tmp_path / "book", tmp_path / "whole.wav":
        clips = tk.segment(path)
        assert set(clips["speaker"]) == {""} and clips["seconds"].sum() > 120


def test_voices_that_never_take_turns_are_told_apart_only_if_asked(turns, tmp_path):
    talks.make_talk(turns[:4], tmp_path / "a.wav", seed=0)
    talks.make_talk(turns[32:36], tmp_path / "b.wav", seed=0)
    assert set(tk.segment(tmp_path)["speaker"]) == {""}
    pairs = {(clip["id"][0], clip["speaker"]) for clip in tk.segment(tmp_path, speakers=2)}
    assert len(pairs) == len({name for _, name in pairs}) == 2


def test_a_strangers_sentence_is_left_out_of_a_reading(reading, turns, tmp_path):
    before, stranger = np.concatenate(reading[:5]), turns[26][1][: 3 * RATE]
    soundfile.write(tmp_path / "a.wav", np.concatenate([before, stranger, *reading[5:10]]), RATE)
    clips, start = tk.segment(tmp_path / "a.wav"), len(before) / RATE
    assert set(clips["speaker"]) == {""}
    assert not covered(clips, start + np.arange(0.3, len(stranger) / RATE - 0.3, 0.1)).any()
    lost = [each for each in clips.skipped if each.kind == "two speakers"]
    assert lost and sum(each.end - each.start for each in lost) < 4


def test_an_orchestra_and_a_noise_give_no_clip(data):
    with pytest.warns(UserWarning, match="sound but no speech.*speech=False"):
        clips = tk.segment(data / "sounds", asr=lambda _: "Thank you.")
    assert not len(clips) and {lost.kind for lost in clips.skipped} == {"no speech"}


def test_a_reading_over_music_is_kept(data, tmp_path):
    wave = load(data / "recordings/simplicissimus.mp3")
    music = np.resize(load(data / "sounds/hungarian_dance.ogg")[: 42 * RATE], len(wave))
    soundfile.write(tmp_path / "a.wav", wave + music * wave.std() / music.std() / 10**0.5, RATE)
    power = wave[: len(wave) // 160 * 160].reshape(-1, 160).var(axis=1)
    spoken = np.flatnonzero(power > power.mean() / 100) / 100
    clips = tk.segment(tmp_path / "a.wav")
    assert covered(clips, spoken).mean() >= 0.8 and set(clips["speaker"]) == {""}


def test_most_of_a_films_speech_is_kept(data):
    clips = tk.segment(data / "recordings/sintel.mp3", language="en", min_seconds=0.5)
    text = " ".join(clips["text"])
    words = "blade innocent fool lucky Thank So gatekeepers searching kindred dragon quest remember"
    assert sum(word in text for word in [*words.split(), "almost"]) >= 9
    assert clips["seconds"].sum() < 45  # of 120, most of which is music
