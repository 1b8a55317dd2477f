// Connects the views to the state, and the state to the reader.

// The address ends in the chosen launch's number, so that a link can point to it.
const launchInAddress = () => launches[location.hash.slice(1) - 1];
state.chosen = launchInAddress() ?? slowest;

drawSummary();
drawWaitsAndPins();
addView(["grouping", "colouring"], drawSwitches);
addView(["kind", "colouring"], drawKinds);
addView([...FILTERS, "sort"], drawTable);
addView(["words"], drawFates);
addView(["chosen"], drawLaunch);
addView([...FILTERS, "grouping", "colouring", "size"], drawFlame);
addView([...FILTERS, "colouring", "size"], drawRoofline);
addView(Object.keys(state).concat("size"), markChosen);
views.push({keys: ["chosen"], draw: () => history.replaceState(null, "", `#${state.chosen.index + 1}`)});

furnish(byId("filter"), {
  input: event => update({words: event.target.value.toLowerCase().split(/\s+/).filter(Boolean)}),
  keydown: stepThroughRows,
}, []);
byId("launches").addEventListener("keydown", stepThroughRows);
byId("reset").addEventListener("click", showAll);
addEventListener("resize", () => update({size: innerWidth}));
addEventListener("hashchange", () => launchInAddress() && reveal(launchInAddress()));
