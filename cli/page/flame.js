// The flame graph: a row for each level of grouping, and widths in proportion to time.

const ROW_HEIGHT = 24, DEEPEST_MODULE = 16;

// Each gives the groups that a launch lies in, from the outermost.
const GROUPINGS = {
  module: launch => launch.module.split("/").filter(Boolean).slice(0, DEEPEST_MODULE),
  operator: launch => [launch.kind, launch.operators],
  order: () => [],
};

// A group's children are groups and launches, in the order in which they first run.
function growTree(name, members, depth, parent) {
  const partOf = launch => GROUPINGS[state.grouping](launch)[depth] ?? launch;
  const parts = groupBy(members, partOf), set = new Set(members);
  const isLaunch = part => typeof part.name !== "string";
  if (parent && parts.length === 1 && !isLaunch(parts[0]))
    return growTree(parts[0].name === name ? name : `${name} / ${parts[0].name}`, members, depth + 1, parent);
  const group = {name, members, parent, ms: timeOf(members), has: launch => set.has(launch)};
  group.children = parts.map(part =>
    isLaunch(part) ? part.name : growTree(part.name, part.members, depth + 1, group));
  if (state.grouping === "operator") group.children.sort(longestFirst);
  return group;
}

function groupColour({members}) {
  const colour = state.colouring === "limit" ? limitColour(meanFraction(members))
    : kindColours.get(groupBy(members, launch => launch.kind).sort(longestFirst)[0]?.name) ?? GREY;
  return `color-mix(in srgb, ${colour} 34%, var(--card))`;
}

function flameBar(item, row, left, width, pixels) {
  const isGroup = Boolean(item.children), members = item.members ?? [item];
  const name = isGroup ? item.name : state.grouping === "module" ? item.operators : item.label;
  const colour = !isGroup ? colourOf(item) : item.parent ? groupColour(item) : "var(--wash)";
  return html("button", {
    class: [isGroup ? "group" : "leaf", pixels < 3 ? "sliver" : "", members.some(isShown) ? "" : "faded"].join(" "),
    style: `top: ${row * ROW_HEIGHT}px; left: ${100 * left}%; width: ${100 * width}%; background: ${colour}`,
    "aria-label": name,
    tabindex: !isGroup && -1, // the table is the keyboard's way to a launch
    ...isGroup ? tip(name, timeAndShare(item.ms), launchCount(members)) : launchMark(item),
    ...isGroup && {click: () => update({zoom: item.parent ? item : null})},
  }, pixels > 34 && name, isGroup && pixels > 150 && ` \u00b7 ${duration(item.ms)}`);
}

function drawFlame() {
  const top = state.zoom ?? growTree("Whole model", launches, 0, null);
  const pixels = byId("flame").clientWidth, ancestors = [];
  for (let group = top.parent; group; group = group.parent) ancestors.unshift(group);
  const bars = ancestors.map((group, row) => flameBar(group, row, 0, 1, pixels));
  let rows = 0;
  (function place(item, row, left, width) {
    bars.push(flameBar(item, row, left, width, width * pixels));
    rows = Math.max(rows, row + 1);
    for (const child of item.children ?? []) {
      const part = item.ms ? width * child.ms / item.ms : 0;
      place(child, row + 1, left, part);
      left += part;
    }
  })(top, ancestors.length, 0, 1);
  fill("flame", bars).style.height = `${rows * ROW_HEIGHT}px`;
  fill("flame-key", "Click a group to zoom in on it, or a launch to look inside.",
    state.colouring === "limit" && [0.01, 0.15, 0.3, 0.5, 0.7].flatMap(fraction =>
      ["\u2003", swatch(limitColour(fraction)), `${100 * fraction}%`]).concat(" of the limit"));
}

function drawSwitches() {
  const choices = (key, labels, alsoChanged) => Object.entries(labels).map(([value, label]) =>
    html("button", {
      "aria-pressed": String(state[key] === value),
      click: () => update({[key]: value, ...alsoChanged}),
    }, label));
  fill("grouping", choices("grouping", {module: "By module", operator: "By operator", order: "In order"}, {zoom: null}));
  fill("colouring", choices("colouring", {operator: "Colour by operator", limit: "by limit"})).hidden = !hasLimits;
}
