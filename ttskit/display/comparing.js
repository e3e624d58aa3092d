// The two players of a listening test. One plays at a time, and Python learns when both were heard.

function secondsPlayed({ played }) {
  let seconds = 0;
  for (let i = 0; i < played.length; i++) seconds += played.end(i) - played.start(i);
  return seconds;
}

function render({ model, el }) {
  el.style.cssText = "display:flex;flex-wrap:wrap;align-items:center;gap:0.5em";
  const players = ["A", "B"].map((side) => {
    const wav = new Blob([model.get(side.toLowerCase())], { type: "audio/wav" });
    const player = new Audio(URL.createObjectURL(wav));
    player.controls = true;
    player.setAttribute("aria-label", side);
    el.append(side, player);
    return player;
  });
  for (const player of players) {
    player.onplay = () => players.find((other) => other !== player).pause();
    player.ontimeupdate = () => {
      if (players.every((each) => secondsPlayed(each) >= each.duration / 2)) {
        model.set("heard", true);
        model.save_changes();
      }
    };
  }
  return () => {
    for (const player of players) {
      player.pause();
      URL.revokeObjectURL(player.src);
    }
  };
}

export default { render };
