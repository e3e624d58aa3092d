// Goes before the booth's script and the explorer's.

/** Name a key in lower case. Under a non-Latin layout or an input method, it goes by its place. */
function keyOf({ key, code }) {
  const isLatin = /^[ -~]+$/.test(key) && key !== "Process";
  return (isLatin ? key : code.replace("Key", "").replace("Space", " ")).toLowerCase();
}
