/**
 * @file Draw the page's SVG charts. state_schema.py defines the panels and rows that the functions take.
 */
import { createSvgElement, formatMinutesSeconds, getElement } from "./dom.js";

const SIGN_BY_LABEL = { positive: "+", negative: "−" };
const CHANCE_LEVEL = 0.5;
const PROBABILITY_TICKS = [0, CHANCE_LEVEL, 1];

const TRACE_DURATION_S = 120;
const TRIAL_DURATION_S = 12;
const TRACE_GAP_S = 2; // samples this far apart are not joined
const TIME_TICK_INTERVAL_S = 30;
const TIME_TICK_MARGIN_S = 3; // a label nearer to the right edge would be clipped
const TRACE_LIMIT_QUANTILE = 0.97;
const TRACE_LIMITS_UM = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100];

const MIN_TRIAL_AXIS_LENGTH = 20;
const MAX_VISIBLE_TRIALS = 40;
const TRIAL_TICK_INTERVAL = 5;
const BAR_WIDTH = 0.72; // in trials

const CAP_MARGIN_MM = 9;
const ORIENTED_CAP_TOP_MARGIN_MM = 17; // leaves room for the side labels
const GRID_COLUMN_WIDTH_MM = 48;
const GRID_ROW_HEIGHT_MM = 16;
const GRID_CHANNEL_LENGTH_MM = 30;
const SCI_LABEL_HEIGHT_MM = 5.2;

/** A chart's linear scales from data to pixels, with margins for the tick labels. */
class Axes {
  #heightPx;
  #widthPx;

  /** Fit the two data ranges to the current size of the SVG element `chart`. */
  constructor(chart, [xMin, xMax], [yMin, yMax]) {
    const bounds = chart.getBoundingClientRect();
    this.#widthPx = bounds.width;
    this.#heightPx = bounds.height;
    this.emPx = parseFloat(getComputedStyle(document.documentElement).fontSize);
    this.xMin = xMin;
    this.xMax = xMax;
    this.yMin = yMin;
    this.yMax = yMax;
  }

  /** Convert the data value `x` to pixels from the left edge. */
  toPixelX(x) {
    const fraction = (x - this.xMin) / (this.xMax - this.xMin);
    const plotWidthPx = this.#widthPx - 3.4 * this.emPx;
    return 3 * this.emPx + fraction * plotWidthPx;
  }

  /** Convert the data value `y` to pixels from the top edge. */
  toPixelY(y) {
    const fraction = (this.yMax - y) / (this.yMax - this.yMin);
    const plotHeightPx = this.#heightPx - 2 * this.emPx;
    return 0.6 * this.emPx + fraction * plotHeightPx;
  }

  /** Create a line across the chart at the data value `y`. */
  createHorizontalLine(y, className) {
    const x1 = this.toPixelX(this.xMin);
    const x2 = this.toPixelX(this.xMax);
    const yPx = this.toPixelY(y);
    return createSvgElement("line", { class: className, x1, x2, y1: yPx, y2: yPx });
  }

  /** Create a grid line and a label for each of the data values `ticks`. */
  createYGrid(ticks, formatTick = String) {
    return ticks.flatMap((tick) => {
      const labelYPx = this.toPixelY(tick) + 0.3 * this.emPx;
      return [this.createHorizontalLine(tick, "grid"), createText(formatTick(tick), 2.6 * this.emPx, labelYPx, "end")];
    });
  }

  /** Create a label below the chart at the data value `x`. */
  createXLabel(x, text) {
    return createText(text, this.toPixelX(x), this.#heightPx - 0.25 * this.emPx, "middle");
  }
}

/** Create a text element whose `anchor` ("middle" or "end") is at the pixel position (`x`, `y`). */
function createText(text, x, y, anchor) {
  return createSvgElement("text", { x, y, "text-anchor": anchor }, text);
}

/** Draw the last two minutes of the `SignalPanel`'s good channels and their mean, with `trials` shaded. */
export function drawTraces({ traces, quality, time_s: latestTimeS }, trials) {
  const startS = Math.max(0, latestTimeS - TRACE_DURATION_S);
  const samples = traces.filter((sample) => sample.time_s >= startS);
  const allChannels = samples.length ? [...samples[0].hbo.keys()] : [];
  const goodChannels = allChannels.filter((channel) => quality?.good[channel] ?? true);
  const limitUm = chooseTraceLimit(samples, goodChannels);
  const chart = getElement("traces");
  const axes = new Axes(chart, [startS, startS + TRACE_DURATION_S], [-limitUm, limitUm]);
  const visibleTrials = trials.filter((row) => row.onset_s !== null && row.onset_s + TRIAL_DURATION_S > startS);
  chart.replaceChildren(
    ...axes.createYGrid([-limitUm, 0, limitUm]),
    ...createTimeLabels(axes),
    ...visibleTrials.flatMap((row) => createTrialSpan(axes, row, latestTimeS)),
    ...createChromophoreTraces(axes, samples, "hbr", goodChannels),
    ...createChromophoreTraces(axes, samples, "hbo", goodChannels),
  );
}

/** Return the smallest axis limit in µM that exceeds 97% of the HbO magnitudes of `channels`, or else the largest. */
function chooseTraceLimit(samples, channels) {
  const magnitudesUm = samples.flatMap((sample) => channels.map((channel) => Math.abs(sample.hbo[channel])));
  magnitudesUm.sort((first, second) => first - second);
  const quantileIndex = Math.floor(magnitudesUm.length * TRACE_LIMIT_QUANTILE);
  const quantileUm = magnitudesUm[quantileIndex] ?? 0;
  return TRACE_LIMITS_UM.find((limitUm) => limitUm > quantileUm) ?? TRACE_LIMITS_UM.at(-1);
}

/** Create the labels of the time axis. */
function createTimeLabels(axes) {
  const labels = [];
  const firstTickS = Math.ceil(axes.xMin / TIME_TICK_INTERVAL_S) * TIME_TICK_INTERVAL_S;
  for (let tickS = firstTickS; tickS < axes.xMax - TIME_TICK_MARGIN_S; tickS += TIME_TICK_INTERVAL_S) {
    labels.push(axes.createXLabel(tickS, formatMinutesSeconds(tickS)));
  }
  return labels;
}

/** Create the shading of a `TrialRow` up to `latestTimeS`, and a text with its number and label. */
function createTrialSpan(axes, { trial, onset_s: onsetS, label }, latestTimeS) {
  const leftPx = axes.toPixelX(Math.max(onsetS, axes.xMin));
  const rightPx = axes.toPixelX(Math.min(onsetS + TRIAL_DURATION_S, latestTimeS));
  const topPx = axes.toPixelY(axes.yMax);
  const width = Math.max(0, rightPx - leftPx);
  const height = axes.toPixelY(axes.yMin) - topPx;
  return [
    createSvgElement("rect", { class: "trial-span", x: leftPx, width, y: topPx, height }),
    createSvgElement("text", { x: leftPx + 4, y: topPx + axes.emPx }, `${trial} ${SIGN_BY_LABEL[label] ?? ""}`),
  ];
}

/** Create a trace of `chromophore` ("hbo" or "hbr") for each of `channels`, and one of their mean. */
function createChromophoreTraces(axes, samples, chromophore, channels) {
  const channelTraces = channels.map((channel) =>
    createTrace(axes, samples, chromophore, (sample) => sample[chromophore][channel]),
  );
  const meanTrace = createTrace(axes, samples, `${chromophore} mean`, (sample) =>
    computeChannelMean(sample[chromophore], channels),
  );
  return [...channelTraces, meanTrace];
}

/** Return the mean of `values` at the indices `channels`, ignoring nulls. Return null if there is no value. */
function computeChannelMean(values, channels) {
  const validValues = channels.map((channel) => values[channel]).filter((value) => value !== null);
  if (!validValues.length) return null;
  return validValues.reduce((sum, value) => sum + value) / validValues.length;
}

/** Create a path through `getValue(sample)`, clipped to the axes. It skips nulls, and is interrupted at gaps. */
function createTrace(axes, samples, className, getValue) {
  let pathCommands = "";
  let previousTimeS = -Infinity;
  for (const sample of samples) {
    const value = getValue(sample);
    if (value === null) continue;
    const command = sample.time_s - previousTimeS < TRACE_GAP_S ? "L" : "M";
    const clippedValue = Math.max(axes.yMin, Math.min(axes.yMax, value));
    const xPx = axes.toPixelX(sample.time_s);
    const yPx = axes.toPixelY(clippedValue);
    pathCommands += `${command}${xPx.toFixed(1)} ${yPx.toFixed(1)}`;
    previousTimeS = sample.time_s;
  }
  return createSvgElement("path", { class: `trace ${className}`, d: pathCommands });
}

/** Draw the latest of `trials`: each one's probability of positive as a bar, its rejection and its label. */
export function drawTrials(trials) {
  const visibleTrials = trials.slice(-MAX_VISIBLE_TRIALS);
  const firstTrial = visibleTrials[0]?.trial ?? 1;
  const lastTrial = visibleTrials.at(-1)?.trial ?? 1;
  const axisLength = Math.max(MIN_TRIAL_AXIS_LENGTH, lastTrial - firstTrial + 1);
  const chart = getElement("trials");
  const axes = new Axes(chart, [firstTrial - 0.5, firstTrial + axisLength - 0.5], [0, 1]);
  chart.replaceChildren(
    ...axes.createYGrid(PROBABILITY_TICKS),
    ...visibleTrials.flatMap((row) => createTrialMarks(axes, row)),
    axes.createHorizontalLine(CHANCE_LEVEL, "chance"),
  );
}

/** Create the bar, the rejection mark, the label's sign and the tick label of a `TrialRow`, where it has them. */
function createTrialMarks(axes, row) {
  const xPx = axes.toPixelX(row.trial);
  const marks = [];
  if (row.p_positive !== null) {
    marks.push(createProbabilityBar(axes, row));
  }
  if (row.rejection_reason) {
    marks.push(createText("✕", xPx, axes.toPixelY(CHANCE_LEVEL) - 0.2 * axes.emPx, "middle"));
  }
  if (row.label) {
    const yPx = row.label === "positive" ? axes.toPixelY(1) + 0.9 * axes.emPx : axes.toPixelY(0) - 0.3 * axes.emPx;
    marks.push(createText(SIGN_BY_LABEL[row.label], xPx, yPx, "middle"));
  }
  if (row.trial === 1 || row.trial % TRIAL_TICK_INTERVAL === 0) {
    marks.push(axes.createXLabel(row.trial, row.trial));
  }
  return marks;
}

/** Create a bar from chance to the probability of a `TrialRow`. */
function createProbabilityBar(axes, { trial, p_positive: probability, label }) {
  const valenceClass = probability >= CHANCE_LEVEL ? "positive" : "negative";
  const labelClass = label ? "" : "unlabelled";
  return createSvgElement("rect", {
    class: `bar ${valenceClass} ${labelClass}`,
    x: axes.toPixelX(trial - BAR_WIDTH / 2),
    width: axes.toPixelX(BAR_WIDTH) - axes.toPixelX(0),
    y: axes.toPixelY(Math.max(probability, CHANCE_LEVEL)),
    height: Math.abs(axes.toPixelY(probability) - axes.toPixelY(CHANCE_LEVEL)),
  });
}

/** Draw the running accuracies `scores` with their intervals, against the number of labelled trials. */
export function drawAccuracy(scores) {
  const minTrialCount = 2; // a balanced accuracy needs one trial of each label
  const maxTrialCount = Math.max(MIN_TRIAL_AXIS_LENGTH, scores.at(-1)?.trials ?? 0);
  const chart = getElement("accuracy-chart");
  const axes = new Axes(chart, [minTrialCount, maxTrialCount], [0, 1]);
  const formatPoints = (key) => scores.map((score) => `${axes.toPixelX(score.trials)},${axes.toPixelY(score[key])}`);
  const bandOutline = [...formatPoints("high"), ...formatPoints("low").toReversed()];
  chart.replaceChildren(
    ...axes.createYGrid(PROBABILITY_TICKS, (fraction) => `${100 * fraction}%`),
    createSvgElement("polygon", { class: "band", points: bandOutline.join(" ") }),
    axes.createHorizontalLine(CHANCE_LEVEL, "chance"),
    createSvgElement("polyline", { class: "score", points: formatPoints("accuracy").join(" ") }),
    createText("chance", axes.toPixelX(maxTrialCount), axes.toPixelY(CHANCE_LEVEL) + 18, "end"),
  );
}

/** Draw `gazePoints` over the current image. Older points are fainter, and the latest is larger. */
export function drawGaze(gazePoints) {
  const circles = gazePoints.map(({ x, y }, index) => {
    const isLatest = index === gazePoints.length - 1;
    return createSvgElement("circle", {
      class: "gaze-point",
      cx: `${100 * x}%`,
      cy: `${100 * y}%`,
      r: isLatest ? 16 : 5,
      opacity: (index + 5) / (gazePoints.length + 4),
    });
  });
  getElement("gaze").replaceChildren(...circles);
}

/** Draw the `CapPanel`, with each channel's coupling if `quality` is not null. The SVG's unit is 1 mm. */
export function drawCap({ layout, optodes_to_reseat: suspectGroups }, quality) {
  const optodePairs = locateOptodePairs(layout);
  const optodes = optodePairs.flat();
  const bounds = computeCapBounds(optodes, layout.is_oriented);
  const channelElements = optodePairs.flatMap((optodePair, channel) =>
    createChannelElements(optodePair, channel, layout, quality),
  );
  const optodesByPosition = new Map(optodes.map((optode) => [`${optode.x} ${optode.y}`, optode]));
  const distinctOptodes = [...optodesByPosition.values()];
  const suspectNames = new Set(suspectGroups.flat());
  const optodeElements = distinctOptodes.flatMap((optode) =>
    createOptodeElements(optode, suspectNames.has(optode.name)),
  );
  const sideLabels = layout.is_oriented ? createSideLabels(bounds) : [];
  const { left, right, top, bottom } = bounds;
  const chart = getElement("cap");
  chart.setAttribute("viewBox", `${left} ${top} ${right - left} ${bottom - top}`);
  chart.replaceChildren(...channelElements, ...optodeElements, ...sideLabels);
}

/**
 * Return each channel's source and detector as `{name, x, y}`, in mm with y pointing down.
 *
 * If the montage has no positions, each channel is a separate pair on a grid.
 */
function locateOptodePairs(layout) {
  const hasPositions = Object.keys(layout.positions_mm).length > 0;
  if (hasPositions) {
    const locateOptode = (name) => {
      const [x, y] = layout.positions_mm[name];
      return { name, x, y: -y };
    };
    return layout.channels.map((optodeNames) => optodeNames.map(locateOptode));
  }
  const columnCount = Math.ceil(Math.sqrt(layout.channels.length));
  return layout.channels.map(([sourceName, detectorName], channel) => {
    const x = GRID_COLUMN_WIDTH_MM * (channel % columnCount);
    const y = GRID_ROW_HEIGHT_MM * Math.floor(channel / columnCount);
    return [
      { name: sourceName, x, y },
      { name: detectorName, x: x + GRID_CHANNEL_LENGTH_MM, y },
    ];
  });
}

/** Return the edges of the rectangle that contains `optodes` and the margins. */
function computeCapBounds(optodes, hasSideLabels) {
  const xValues = optodes.map((optode) => optode.x);
  const yValues = optodes.map((optode) => optode.y);
  const topMarginMm = hasSideLabels ? ORIENTED_CAP_TOP_MARGIN_MM : CAP_MARGIN_MM;
  return {
    left: Math.min(...xValues) - CAP_MARGIN_MM,
    right: Math.max(...xValues) + CAP_MARGIN_MM,
    top: Math.min(...yValues) - topMarginMm,
    bottom: Math.max(...yValues) + CAP_MARGIN_MM,
  };
}

/** Return the CSS class for the coupling of the channel with index `channel`. */
function getCouplingClass(quality, channel) {
  if (!quality) return "unknown";
  return quality.good[channel] ? "good" : "bad";
}

/** Create the line of the channel with index `channel`, and a label with its scalp coupling index if that is known. */
function createChannelElements([source, detector], channel, layout, quality) {
  const couplingClass = getCouplingClass(quality, channel);
  const line = createSvgElement("line", {
    class: layout.short_indices.includes(channel) ? `${couplingClass} short` : couplingClass,
    x1: source.x,
    y1: source.y,
    x2: detector.x,
    y2: detector.y,
  });
  if (!quality) return [line];

  const isGood = quality.good[channel];
  const sciText = (quality.sci[channel] ?? 0).toFixed(2);
  const x = (source.x + detector.x) / 2;
  const y = (source.y + detector.y) / 2;
  const width = isGood ? 10.4 : 15;
  const height = SCI_LABEL_HEIGHT_MM;
  const background = createSvgElement("rect", { x: x - width / 2, y: y - height / 2, width, height });
  const label = createSvgElement("text", { class: couplingClass, x, y }, isGood ? sciText : `✕ ${sciText}`);
  return [line, background, label];
}

/** Create an optode's circle and label, highlighted if it `needsReseating`. */
function createOptodeElements({ name, x, y }, needsReseating) {
  const className = needsReseating ? "reseat" : "";
  const radiusMm = needsReseating ? 7 : 5.8;
  return [
    createSvgElement("circle", { class: className, cx: x, cy: y, r: radiusMm }),
    createSvgElement("text", { class: className, x, y }, name),
  ];
}

/** Create the labels of the participant's right and left, in the top corners of the cap's bounds. */
function createSideLabels({ left, right, top }) {
  return [
    createSvgElement("text", { class: "side start", x: left + 2, y: top + 4 }, "← Participant's RIGHT"),
    createSvgElement("text", { class: "side end", x: right - 2, y: top + 4 }, "Participant's LEFT →"),
  ];
}
