// The roofline: each launch's speed against its operations per byte, under the GPU's two limits.

const points = launches.filter(launch => launch.flops > 0 && launch.bytes > 0 && launch.ms > 0)
  .sort(longestFirst)
  .map(launch => ({launch, x: launch.flops / launch.bytes, y: 1000 * launch.flops / launch.ms}));

// A logarithmic axis that holds `values`, from the pixel `start` to `end`.
function logAxis(values, start, end) {
  const logs = values.map(Math.log10).sort((a, b) => a - b);
  const low = logs[0] - 0.35, high = logs.at(-1) + 0.45, ticks = [];
  for (let power = Math.ceil(low); power <= high; power++) ticks.push(10 ** power);
  const at = value => start + (end - start) * (Math.log10(value) - low) / (high - low);
  return {at, ticks, start, end, least: 10 ** low};
}

function drawGrid(x, y) {
  return [
    ...x.ticks.flatMap(tick => [
      svg("line", {x1: x.at(tick), x2: x.at(tick), y1: y.start, y2: y.end}),
      svg("text", {x: x.at(tick), y: y.start + 14, "text-anchor": "middle"}, rounded(tick))]),
    ...y.ticks.flatMap(tick => [
      svg("line", {x1: x.start, x2: x.end, y1: y.at(tick), y2: y.at(tick)}),
      svg("text", {x: x.start - 6, y: y.at(tick) + 4, "text-anchor": "end"}, scaled(tick, "FLOP/s"))]),
    svg("text", {x: (x.start + x.end) / 2, y: y.start + 29, "text-anchor": "middle"}, "FLOP per byte"),
  ];
}

function drawRoof(x, y, ridge) {
  const foot = Math.max(x.least, y.least / profile.peakBytes);
  const [footX, footY] = [x.at(foot), y.at(foot * profile.peakBytes)];
  const [ridgeX, ridgeY] = [x.at(ridge), y.at(profile.peakFlops)];
  const slope = Math.atan2(ridgeY - footY, ridgeX - footX) * 180 / Math.PI;
  return [
    svg("polyline", {points: [footX, footY, ridgeX, ridgeY, x.end, ridgeY].join(" ")}),
    svg("text", {x: x.end, y: ridgeY - 6, "text-anchor": "end"}, scaled(profile.peakFlops, "FLOP/s")),
    svg("text", {x: 14, y: -7, transform: `translate(${footX} ${footY}) rotate(${slope})`},
      `memory, ${scaled(profile.peakBytes, "B/s")}`),
  ];
}

function drawRoofline() {
  byId("roofline-section").hidden = !points.length;
  if (!points.length) return;
  const {width, height} = byId("roofline").getBoundingClientRect();
  const ridge = profile.peakFlops / profile.peakBytes;
  const corner = ridge > 0 ? [{x: ridge, y: profile.peakFlops}] : [];
  const x = logAxis(points.concat(corner).map(point => point.x), 78, width - 2);
  const y = logAxis(points.concat(corner).map(point => point.y), height - 32, 6);
  fill("roofline", drawGrid(x, y), ridge > 0 && drawRoof(x, y, ridge), points.map(point =>
    svg("circle", {
      cx: x.at(point.x), cy: y.at(point.y),
      r: Math.max(2.5, 10 * Math.sqrt(point.launch.ms / points[0].launch.ms)),
      class: !isShown(point.launch) && "faded",
      style: `fill: ${colourOf(point.launch)}`,
      ...launchMark(point.launch),
    })));
  const missing = launches.length - points.length;
  fill("roofline-key", "Area is time.", missing > 0 && ` Leaves out ${missing} with no arithmetic.`);
}
