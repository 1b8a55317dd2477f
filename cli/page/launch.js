// The side panel: all that is known about one launch.

const CUDA_KEYWORDS = "auto bool break const constexpr continue double else extern float for if int " +
  "long return sizeof static struct template typedef typename unsigned using void while";
const CUDA_TOKENS = new RegExp([
  String.raw`(//.*|/\*[^]*?\*/)`,
  String.raw`(^\s*#\s*\w+|\b(?:__\w+__|${CUDA_KEYWORDS.replaceAll(" ", "|")})\b)`,
  String.raw`("[^"\n]*"|\b\d[\w.]*)`,
].join("|"), "m");

// Splitting gives plain text and then the three groups, over and over.
const highlighted = source => html("pre", {}, source.split(CUDA_TOKENS).map((text, at) =>
  text && at % 4 ? html("span", {class: ["", "comment", "keyword", "literal"][at % 4]}, text) : text));

const part = (title, ...beside) => html("div", {class: "heading"}, html("h3", {}, title), beside);

// Long lists keep their tails folded away.
function foldedList(listRows, shown) {
  const rest = listRows.length > shown + 1 ? listRows.splice(shown) : [];
  return [html("table", {class: "list"}, listRows), rest.length > 0 && html("details", {},
    html("summary", {}, `${rest.length} more`), html("table", {class: "list"}, rest))];
}

function launchFigures({ms, fraction, bound, flops, bytes}) {
  const amount = (name, count, unit) =>
    count > 0 && figure(name, scaled(count, unit), ms > 0 && scaled(1000 * count / ms, `${unit}/s`));
  return html("dl", {class: "figures"},
    figure("Time", duration(ms), `${percent(shareOf(ms))} of all`),
    hasLimits && figure("Of limit", percent(fraction), bound),
    amount("Arithmetic", flops, "FLOP"), amount("Memory", bytes, "B"));
}

function tacticsPart({candidates, tactic}) {
  if (candidates.length < 2) return [];
  const timed = candidates.filter(candidate => candidate.ms > 0).sort((a, b) => a.ms - b.ms);
  const untimed = candidates.filter(candidate => !candidate.ms);
  const row = ({tactic: name, ms}) => listRow(
    name === tactic ? html("b", {}, `${name} \u2713`) : name,
    html("div", {class: "number"}, ms ? duration(ms) : note("not timed")),
    ms > 0 && meter(ms / timed.at(-1).ms, name === tactic ? "var(--accent)" : GREY));
  return [part("Tactics", timed.length > 0 && note("as the tuner timed them")),
    ...foldedList([...timed, ...untimed].map(row), Math.max(timed.length, 3))];
}

function sourcePart({source: place, symbol}) {
  const source = profile.sources[place], dialog = byId("wide-source");
  if (!source) return [];
  const sharing = launches.filter(launch => launch.source === place);
  const widen = () => fill("wide-source",
    html("div", {class: "heading"}, html("h2", {}, symbol), link("Close", () => dialog.close())),
    highlighted(source)).showModal();
  return [
    part("Kernel", sharing.length > 1 && note(`shared by ${launchCount(sharing)}`), link("Widen", widen)),
    highlighted(source),
  ];
}

function drawLaunch() {
  const launch = state.chosen;
  if (!launch) return fill("launch", note("This model needs no launch."));
  fill("launch",
    html("p", {class: "note"}, swatch(kindColours.get(launch.kind)),
      `Launch ${launch.index + 1} of ${launches.length}`),
    html("h2", {}, launch.label),
    html("p", {class: "quiet"}, `${launch.operators}, as ${launch.tactic}`),
    launchFigures(launch),
    launch.nodes.length > 0 && [part("ONNX nodes"),
      ...foldedList(launch.nodes.map(node => listRow(note(node.operator), node.name)), 8)],
    launch.operands.length > 0 && [part("Operands"), ...foldedList(launch.operands.map(operand =>
      listRow(note(operand.role), operand.type, operand.shape)), 8)],
    launch.whyInFloats && [part("Why it ran in floats"), html("p", {}, launch.whyInFloats)],
    launch.boundary && [part("Why fusion ends here"), html("p", {}, launch.boundary)],
    tacticsPart(launch), sourcePart(launch)).scrollTop = 0;
}
