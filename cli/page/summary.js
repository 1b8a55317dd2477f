// The totals, the findings, what holds up the host, and the time by operator.

function drawSummary() {
  document.title = `${profile.model} - fastinfer profile`;
  fill("model", profile.model);
  fill("setting", [profile.device, profile.precision, `fastinfer ${profile.version}`].join(" \u00b7 "));
  const flops = sum(launches, launch => launch.flops);
  const transferMs = profile.uploadMs + profile.downloadMs;
  fill("totals",
    figure("Latency", duration(profile.ms), `median of ${counted(profile.runs, "run")}`),
    figure("Sum of launches", duration(totalMs), `${launchCount(launches)}, one by one`),
    hasLimits && figure("Of the GPU's limit", percent(meanFraction(launches)), "weighted by time"),
    flops > 0 && figure("Arithmetic", scaled(flops, "FLOP"), scaled(1000 * flops / profile.ms, "FLOP/s")),
    transferMs > 0 && figure("Transfers", duration(transferMs), "not in the latency"),
    profile.activationBytes > 0 &&
      figure("Activations", `${rounded(profile.activationBytes / 2 ** 20)} MiB`, "working memory"));
  fill("findings", profile.findings.map(({text, launch}) => html("li", {}, `${text} `,
    launch >= 0 && link("Show it", () => reveal(launches[launch])),
  ))).hidden = !profile.findings.length;
}

function drawWaitsAndPins() {
  const nodeText = index => `${profile.nodes[index].name} (${profile.nodes[index].operator})`;
  const rows = [
    ...profile.waits.map(({node, tensors, calls}) => listRow(note("Wait"),
      `${node < 0 ? "An output's shape" : nodeText(node)} needs ${tensors} from the GPU` +
      (calls > 1 ? `, ${calls} times` : ""))),
    ...profile.pins.map(node => listRow(note("Pin"), `${nodeText(node)} ties the plan to one size`)),
  ];
  fill("host", rows);
  byId("host-section").hidden = !rows.length;
}

function drawKinds() {
  fill("kinds", kinds.map(({name, members, ms}) => html("button", {
    "aria-pressed": String(name === state.kind),
    click: () => update({kind: name === state.kind ? null : name}),
    ...tip(name, timeAndShare(ms), `${launchCount(members)}, with what is fused into them`),
  },
  html("span", {class: "clipped"}, `${name} `, note(`\u00d7${members.length}`)),
  meter(ms / kinds[0].ms, state.colouring === "limit" ? limitColour(meanFraction(members)) : kindColours.get(name)),
  html("span", {class: "number"}, percent(shareOf(ms))))));
}
