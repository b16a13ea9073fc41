// How some queries of one head should weigh their keys, beside how the engine's do.

function drawKeys(root, { head, batch_row: batchRow, queries, keys, right, used }) {
  const names = [...keys.map((run) => named("position", run)), "other requests' keys", "empty slots"];
  // The last two are drawn only where they have weight.
  const columns = range(names.length).filter((key) => key < keys.length || used.some((row) => row[key] > 0.005));
  const [left, size] = [44, Math.max(12, Math.min(22, Math.floor(400 / columns.length)))];
  const floor = queries.length * size + 4;
  const x = (column) => left + column * size + (columns[column] < keys.length ? 0 : 10);

  const panel = (title, weights, style) => {
    const node = canvas(x(columns.length - 1) + size + 12, floor + 20, { role: "img", "aria-label": title });
    queries.forEach((query, row) => {
      node.append(label(left - 6, (row + 0.5) * size + 8, query, "end small"));
      columns.forEach((key, column) => {
        const place = { x: x(column), y: row * size + 4, width: size - 1, height: size - 1 };
        const [should, does] = [right, used].map((all) => percent(Math.round(1e3 * all[row][key]) / 1e3));
        const opacity = Math.sqrt(Math.min(1, Math.max(0, weights[row][key])));
        node.append(
          svg("rect", { ...place, class: "absent" }),
          svg("rect", { ...place, class: `weight ${style}`, "fill-opacity": opacity },
            svg("title", {}, `Query ${query}, ${names[key]}: ${does} in the engine, and rightly ${should}`)));
      });
    });
    const every = Math.ceil(30 / size);
    columns.forEach((key, column) => {
      const text = key < keys.length ? (column % every ? "" : keys[key][0]) : ["R", "E"][key - keys.length];
      node.append(label(x(column) + size / 2, floor + 14, text, "middle small"));
    });
    node.append(label(left - 6, floor + 14, "key", "end small"));
    return html("div", {}, html("h3", {}, title), node);
  };
  const others = columns.length > keys.length ? " R is other requests' keys, and E is empty slots." : "";
  root.append(
    html("div", { class: "pair", id: "keys" },
      panel("Keys that each query should weigh", right, "error"), panel("Keys that it weighs in the engine", used, "wrong0")),
    hint(`Head ${head}, batch row ${batchRow}. A row is a query, and a stronger colour is more weight.${others}`));
}
