// The table of launches, and the nodes that need none.

const gauge = (fraction, length, colour) =>
  html("span", {class: "gauge"}, percent(fraction), meter(length, colour));
const slowest = [...launches].sort(longestFirst)[0];

// A cell shows its key, unless the column says otherwise. Times sort from the longest first.
const COLUMNS = [
  {name: "#", width: "44px", style: "number quiet", key: l => l.index + 1},
  {name: "Time", width: "78px", style: "number", sign: -1, key: l => l.ms, cell: l => duration(l.ms)},
  {name: "Share", width: "100px", sign: -1, key: l => l.ms,
   cell: l => gauge(shareOf(l.ms), l.ms / slowest.ms, kindColours.get(l.kind))},
  hasLimits && {name: "Of limit", width: "100px", key: l => l.fraction,
                cell: l => gauge(l.fraction, l.fraction, limitColour(l.fraction))},
  {name: "Layer", width: "auto", style: "tail", key: l => l.label, cell: l => html("bdi", {}, l.label)},
  {name: "Operators", width: "16%", key: l => l.operators},
  {name: "Tactic", width: "12%", style: "quiet", key: l => l.tactic},
  {name: "Output", width: "12%", style: "quiet", key: l => l.output},
].filter(Boolean);

const rows = launches.map(launch =>
  html("tr", {"data-launch": launch.index, click: () => update({chosen: launch})},
    COLUMNS.map(({style = "", key, cell}) => html("td",
      {class: style, title: typeof key(launch) === "string" && key(launch)},
      cell ? cell(launch) : String(key(launch))))));

const naturally = new Intl.Collator("en", {numeric: true}).compare;

function shownLaunches() {
  const {key} = COLUMNS.find(column => column.name === state.sort.column);
  const compare = (a, b) => typeof a === "string" ? naturally(a, b) : a - b;
  return launches.filter(isShown).sort((a, b) => state.sort.sign * compare(key(a), key(b)));
}

function columnHeading({name, width, style = "", sign = 1}) {
  const isSorted = name === state.sort.column;
  return html("th", {
    class: style,
    style: `width: ${width}`,
    "aria-sort": isSorted && (state.sort.sign > 0 ? "ascending" : "descending"),
    click: () => update({sort: {column: name, sign: isSorted ? -state.sort.sign : sign}}),
  }, html("button", {}, name));
}

function drawTable() {
  const shown = shownLaunches(), isFiltered = shown.length < launches.length;
  fill("columns", COLUMNS.map(columnHeading));
  fill("rows", shown.map(launch => rows[launch.index]));
  fill("shown", isFiltered && `${shown.length} of ${launchCount(launches)}: ${timeAndShare(timeOf(shown))}`);
  byId("reset").hidden = !isFiltered;
}

const FATES = {
  launched: "in launches",
  folded: "folded while planning",
  view: "only a view",
  dead: "needed by no output",
};
const MOST_UNLAUNCHED = 20;

// A search for a node finds it even if no launch has it.
function drawFates() {
  const counts = groupBy(profile.nodes, node => node.fate);
  fill("fates", `${counted(profile.nodes.length, "ONNX node")}: `,
    counts.map(({name, members}) => `${members.length} ${FATES[name]}`).join(", "), ".");
  const found = profile.nodes.filter(node => state.words.length && node.fate !== "launched" &&
    hasWords(`${node.name} ${node.operator}`.toLowerCase()));
  fill("unlaunched",
    found.slice(0, MOST_UNLAUNCHED).map(node => listRow(note(FATES[node.fate]), node.operator, node.name)),
    found.length > MOST_UNLAUNCHED && listRow(note(`and ${found.length - MOST_UNLAUNCHED} more`), "", ""));
}

function showAll() {
  byId("filter").value = "";
  update({zoom: null, kind: null, words: []});
}

function reveal(launch) {
  if (!isShown(launch)) showAll();
  update({chosen: launch});
  byId("launches").scrollTop = rows[launch.index].offsetTop - byId("launches").clientHeight / 2;
  byId("launch").scrollIntoView({block: "nearest"}); // on a narrow screen it is at the bottom
}

function stepThroughRows(event) {
  const step = {ArrowDown: 1, ArrowUp: -1}[event.key];
  if (!step) return;
  event.preventDefault();
  const shown = shownLaunches(), next = shown[shown.indexOf(state.chosen) + step];
  if (!next) return;
  update({chosen: next});
  rows[next.index].scrollIntoView({block: "nearest"});
}
