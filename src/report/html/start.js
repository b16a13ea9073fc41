// Draws the figures that the page has a place for, and opens on the first divergence.

if (data.checkpoints.length) {
  const choose = (checkpoint) => {
    const result = checkpoint && worst(checkpoint.results);
    map.choose(map.find((cell) => cell.checkpoint === checkpoint && cell.result === result));
  };
  const map = drawMap(document.getElementById("map"), (checkpoint) => mark(checkpoint));
  const mark = drawDepth(document.getElementById("depth"), choose);
  // With nothing wrong, the checkpoint that came closest.
  const results = data.checkpoints.map((checkpoint) => worst(checkpoint.results));
  const first = results.find((result) => result?.status === "wrong") ?? worst(results.filter(Boolean));
  choose(data.checkpoints[results.indexOf(first)]);
}
if (data.closeup) drawCloseup(document.getElementById("closeup"), data.closeup);
if (data.closeup?.keys) drawKeys(document.getElementById("closeup"), data.closeup.keys);
