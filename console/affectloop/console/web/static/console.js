/**
 * @file The page's entry point: poll the whole state five times a second, display it, and send the operator's commands.
 *
 * The page accumulates no session data. state_schema.py defines the state's fields. In the phase "empty" the state has
 * no panels.
 */
import { showLibrary, showSessions } from "./browse.js";
import { drawAccuracy, drawCap, drawGaze, drawTraces, drawTrials } from "./charts.js";
import { createHtmlElement, formatMinutesSeconds, formatSigned, getElement, requestJson, setText } from "./dom.js";

const POLL_INTERVAL_MS = 200;
const POLL_TIMEOUT_MS = 1500;
const STATUS_DURATION_MS = 4000;
const MAX_LISTED_SUSPECTS = 5;
const TITLE_BY_PHASE = { empty: "No session", waiting: "Waiting for the signal", finished: "Finished" };
const TITLE_BY_HOLD_REASON = {
  start: "Ready to start",
  break: "Break",
  pause: "Paused",
  tracker: "Calibrating the eye tracker",
};
const DESCRIPTION_BY_POLICY = {
  steer: "steering",
  similar: "similar feeling",
  explore: "exploring",
  sham: "sham",
  blinded: "blinded",
};

const actionButtons = document.querySelectorAll("[data-action]");
const blurCheckboxes = document.querySelectorAll(".blur");

let state = { phase: "empty" };
let isDisconnected = false;
// This tab's latest change of Blur overrides any state that was requested before the server answered the change.
let latestBlurChange = { responseTimeMs: -Infinity, request: Promise.resolve() };

/** Return the page's heading, which says what the session is doing. */
function formatTitle() {
  const { controls, signal, trials } = state;
  const holdReason = controls?.hold_reason;
  if (holdReason && state.phase !== "finished") return TITLE_BY_HOLD_REASON[holdReason];
  if (state.phase in TITLE_BY_PHASE) return TITLE_BY_PHASE[state.phase];
  if (state.phase === "running") {
    const title = `Trial ${trials.rows.at(-1).trial}`;
    return trials.last_planned_trial ? `${title} of ${trials.last_planned_trial}` : title;
  }
  const warmUpLeftS = signal.quality?.warm_up_left_s;
  if (warmUpLeftS) return `Warming up, ${Math.ceil(warmUpLeftS)} s`;
  return controls.accepts_commands ? "Before the first picture" : "Fitting the cap";
}

/** Return the most urgent alarm as `{title, text, canAcknowledge}`, or null if there is none. */
function getAlarmBanner() {
  if (state.phase === "finished" || state.phase === "empty") return null;
  if (isDisconnected) {
    const text = "affectloop does not answer, and this page is stale. Look at its terminal.";
    return { title: "⚠ NO ANSWER", text, canAcknowledge: false };
  }
  if (state.signal.outage_s) {
    const text = "Check the device's battery and Bluetooth link, and that OxySoft is measuring.";
    return { title: `⚠ NO SIGNAL ${Math.floor(state.signal.outage_s)} s`, text, canAcknowledge: false };
  }
  const unacknowledgedAlarms = state.log.alarms.filter((alarm) => !alarm.is_acknowledged);
  const text = unacknowledgedAlarms.at(-1)?.message;
  if (!text) return null;
  const title = unacknowledgedAlarms.length > 1 ? `⚠ ${unacknowledgedAlarms.length} ALARMS` : "⚠ ALARM";
  return { title, text, canAcknowledge: true };
}

/** Return the name of the view that the URL's fragment selects, or else of the one that suits the phase. */
function getViewName() {
  const [requestedView] = location.hash.slice(1).split("?");
  if (requestedView === "past" || requestedView === "library") return requestedView;
  if (state.phase === "empty" || state.phase === "waiting") return "empty";
  if (requestedView === "cap" || requestedView === "session") return requestedView;
  return state.phase === "fitting" ? "cap" : "session";
}

/** Load the image of `row` (a `TrialRow` or `NextTrialPanel`) into the element `id`, or hide that if there is none. */
function showTrialImage(id, row, hasSaliencyOverlay) {
  let url = "";
  if (row?.image) {
    // The session id makes the URL change when another session has the same trial number.
    const query = `saliency=${hasSaliencyOverlay}&blur=${state.is_blurred}&${state.header.session_id}`;
    url = `api/trials/${row.trial}/picture?${query}`;
  }
  const image = getElement(id);
  if (image.dataset.url === url) return;
  image.dataset.url = url;
  image.hidden = true; // until it has loaded, so that a stale or unblurred image is never visible
  if (url) image.src = url;
}

/** Reveal the image that has loaded, unless `showTrialImage` has cleared it meanwhile. */
function handleImageLoad({ target: image }) {
  image.hidden = !image.dataset.url;
  image.style.setProperty("--aspect-ratio", image.naturalWidth / image.naturalHeight);
}

/** Return the advice above the cap, from the quality report and the groups of optodes to reseat. */
function formatCapAdvice(quality, suspectGroups) {
  if (!quality) return "Measuring";
  if (!suspectGroups.length) return `✓ All ${quality.good.length} channels are good`;
  if (suspectGroups.length > MAX_LISTED_SUSPECTS) return "✕ Most optodes have no contact. Check the cap";
  const suspects = suspectGroups.map((optodeNames) => optodeNames.join(" or "));
  return `✕ Reseat ${suspects.join(", ")}`;
}

/** Update the view of the cap. */
function showCap() {
  const { quality } = state.signal;
  const { layout, optodes_to_reseat: suspectGroups } = state.cap;
  setText("cap-advice", formatCapAdvice(quality, suspectGroups));
  getElement("cap-advice").className = suspectGroups.length ? "lead bad" : "lead good";
  const sentences = [`${layout.name}.`];
  if (layout.is_oriented) sentences.push("Drawn as worn on the forehead, with you facing the participant.");
  if (layout.short_indices.length) sentences.push("Thin lines are short channels.");
  setText("cap-description", sentences.join(" "));
  drawCap(state.cap, quality);
}

/** Show the number of good channels in `quality`, which may be null. */
function showCoupling(quality) {
  if (!quality) {
    setText("coupling", "");
    return;
  }
  const goodCount = quality.good.filter(Boolean).length;
  setText("coupling", `${goodCount} of ${quality.good.length} channels good`);
}

/** Show the probability or the rejection reason of the latest of `trials` that has an outcome. */
function showLatestOutcome(trials) {
  const row = trials.findLast((candidate) => candidate.p_positive !== null || candidate.rejection_reason);
  let text = "–";
  let className = "";
  if (row?.p_positive != null) {
    const isPositive = row.p_positive >= 0.5;
    const arrow = isPositive ? "▲" : "▼";
    text = `${arrow} ${row.p_positive.toFixed(2)}`;
    className = isPositive ? "positive" : "negative";
  } else if (row) {
    text = `✕ ${row.rejection_reason.replace("_", " ")}`;
  }
  setText("latest-outcome", text);
  getElement("latest-outcome").className = className;
}

/** Show the running accuracy `score` and whether it is above chance. It is undefined until both labels occur. */
function showAccuracy(score) {
  if (!score) {
    setText("accuracy", "–");
    setText("verdict", "Needs labelled trials of both kinds");
    return;
  }
  const verdict = score.above_chance ? "Above chance" : "Not shown above chance";
  setText("accuracy", `${Math.round(100 * score.accuracy)}%`);
  setText("verdict", `${verdict}, ${score.trials} labelled`);
}

/** Show the image of `latestTrial`, dimmed after its offset. `latestTrial` is undefined before the first trial. */
function showCurrentImage(latestTrial) {
  setText("image-title", latestTrial?.image ?? "Picture");
  getElement("image-wrapper").className = latestTrial?.is_showing ? "" : "ended";
  showTrialImage("current-image", latestTrial, getElement("saliency").checked);
}

/** Show the image of `nextTrial`, which may be null, and the reason for it. */
function showNextTrial(nextTrial) {
  let imageText = nextTrial?.image ?? "";
  if (nextTrial?.valence != null) {
    imageText += ` (${formatSigned(nextTrial.valence)})`;
  }
  setText("next-title", nextTrial ? `Next: trial ${nextTrial.trial}` : "Next");
  setText("next-image-name", imageText);
  setText("next-explanation", nextTrial?.explanation ?? "No picture is planned.");
  showTrialImage("next-image", nextTrial, false);
}

/** Create the list item of a `ProcessHealthRow`. */
function createHealthItem({ name, is_healthy: isHealthy, status_text: statusText }) {
  const symbol = isHealthy ? "✓" : "✕";
  const heading = createHtmlElement("b", {}, `${symbol} ${name}`);
  return createHtmlElement("li", { class: isHealthy ? "" : "bad" }, heading, ` ${statusText}`);
}

/** Create the list item of a `NoteEntry`, which has a `text`, or of an `AlarmEntry`, which has a `message`. */
function createLogItem(entry) {
  const time = createHtmlElement("b", {}, formatMinutesSeconds(entry.time_s ?? 0));
  const text = entry.text ?? `⚠ ${entry.message}`;
  return createHtmlElement("li", { class: entry.message ? "bad" : "" }, time, text);
}

/** List the notes and alarms, latest first. An unchanged list is not rebuilt, so a selection in it survives. */
function showLog({ notes, alarms }) {
  const list = getElement("log-entries");
  const version = `${state.header.session_id} ${notes.length} ${alarms.at(-1)?.seq}`;
  if (list.dataset.version === version) return;
  list.dataset.version = version;
  const entries = [...notes, ...alarms].sort((first, second) => second.time_s - first.time_s);
  list.replaceChildren(...entries.map(createLogItem));
}

/** Update the view of the session. The charts come last, because their sizes depend on the texts. */
function showSession() {
  const trials = state.trials.rows;
  const scores = trials.map((row) => row.running_accuracy).filter((score) => score?.accuracy != null);
  showCoupling(state.signal.quality);
  showLatestOutcome(trials);
  showAccuracy(scores.at(-1));
  showCurrentImage(trials.at(-1));
  showNextTrial(state.next_trial);
  getElement("health").replaceChildren(...state.health.map(createHealthItem));
  showLog(state.log);
  drawTraces(state.signal, trials);
  drawTrials(trials);
  drawAccuracy(scores);
  drawGaze(state.gaze_points);
}

/** Show and enable the buttons that apply in the current state. */
function showControls() {
  const isFinished = state.phase === "finished";
  const isLive = !isFinished && !isDisconnected;
  const acceptsCommands = isLive && state.controls?.accepts_commands;
  const holdReason = state.controls?.hold_reason;
  const isAllowedByAction = {
    start: holdReason && holdReason !== "tracker",
    pause: !holdReason,
    skip: !holdReason,
    blank: state.trials?.rows.at(-1)?.is_showing,
  };
  getElement("controls").hidden = state.phase === "empty";
  getElement("participant-wait").hidden = !state.controls?.is_waiting_for_participant;
  for (const button of actionButtons) {
    button.disabled = !acceptsCommands || !isAllowedByAction[button.dataset.action];
  }
  for (const field of getElement("note").elements) {
    field.disabled = !isLive || state.phase === "waiting";
  }
  getElement("stop").hidden = isFinished;
  getElement("stop").disabled = isDisconnected;
  getElement("report").hidden = !isFinished || isDisconnected;
  getElement("report").href = `api/sessions/${state.header?.session_id}/report`;
  if (isFinished && isDisconnected) {
    setText("command-status", "The console has closed. `affectloop console` opens past sessions.");
  }
}

/** Return the line beside the heading: the participant, whether it is a replay, the policy and the session time. */
function formatSessionSummary() {
  if (state.phase === "empty") return "";
  const { header, signal } = state;
  const descriptions = [];
  if (header.participant) descriptions.push(header.participant);
  if (header.is_replay) descriptions.push("replay");
  if (header.policy in DESCRIPTION_BY_POLICY) descriptions.push(DESCRIPTION_BY_POLICY[header.policy]);
  if (signal.time_s) descriptions.push(formatMinutesSeconds(signal.time_s));
  return descriptions.join(" · ");
}

/** Update the heading and the tab's title, which starts with a warning sign if `hasAlarm`. */
function showHeader(hasAlarm) {
  const title = formatTitle();
  const alarmPrefix = hasAlarm ? "⚠ " : "";
  document.title = `${alarmPrefix}${title} · affectloop`;
  setText("phase", title);
  getElement("simulated").hidden = !state.header?.is_simulated;
  setText("session-summary", formatSessionSummary());
}

/** Show the `banner` from `getAlarmBanner`, or hide the alarm if it is null. */
function showAlarmBanner(banner) {
  getElement("alarm").hidden = !banner;
  if (!banner) return;
  setText("alarm-title", banner.title);
  setText("alarm-text", banner.text);
  getElement("acknowledge").hidden = !banner.canAcknowledge;
}

/** Make the view `viewName` the only visible one, and mark its link. */
function selectView(viewName) {
  for (const view of document.querySelectorAll("main")) {
    view.hidden = view.id !== `view-${viewName}`;
  }
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${viewName}`;
  }
}

/** Update the Blur checkboxes and the library's thumbnails, which are blurred until the first state arrives. */
function showBlurSetting() {
  for (const checkbox of blurCheckboxes) {
    checkbox.checked = state.is_blurred;
  }
  document.body.className = state.is_blurred === false ? "" : "blurred";
}

/** Return the text that is shown while there is no signal yet, or no session. */
function formatEmptyText() {
  if (state.phase === "waiting") {
    return `Looking for the LSL stream "${state.header.stream_name}".\nStart it in OxySoft.`;
  }
  return "No session is running here.\nStart one with affectloop run, or try affectloop demo.";
}

/** Update everything that depends on `state`. */
function showPage() {
  const viewName = getViewName();
  const banner = getAlarmBanner();
  showHeader(banner !== null);
  showAlarmBanner(banner);
  selectView(viewName);
  showBlurSetting();
  setText("empty-text", formatEmptyText());
  showControls();
  if (viewName === "cap") showCap();
  if (viewName === "session") showSession();
}

/** Show the view that the URL's fragment selects, and fetch its data if that is not part of `state`. */
function handleNavigation() {
  showPage();
  const viewName = getViewName();
  if (viewName === "past") showSessions();
  if (viewName === "library") showLibrary();
}

/**
 * Post `body` to `api/path`. Then show the error's message, or else `successText` for a few seconds.
 *
 * @returns {Promise<boolean>} Whether the request succeeded.
 */
async function postRequest(path, body, successText = "") {
  try {
    await requestJson(`api/${path}`, body);
  } catch (error) {
    setText("command-status", `✕ ${error.message}`);
    return false;
  }
  setText("command-status", successText);
  setTimeout(() => clearStatus(successText), STATUS_DURATION_MS);
  return true;
}

/** Clear the status line if it still shows `text`. */
function clearStatus(text) {
  if (getElement("command-status").textContent === text) {
    setText("command-status", "");
  }
}

/** Send the command `action` to the presenter. */
function sendCommand(action) {
  const successText = action === "pause" ? "Pauses before the next picture" : "";
  postRequest("command", { action }, successText);
}

/** Apply `isBlurred` to this tab at once, and send it to the server after the previous change has been answered. */
function setBlur(isBlurred) {
  const change = { isBlurred, responseTimeMs: Infinity };
  change.request = latestBlurChange.request.then(async () => {
    await postRequest("blur", { blur: isBlurred });
    change.responseTimeMs = performance.now();
  });
  latestBlurChange = change;
  state.is_blurred = isBlurred;
  showPage();
}

/** Send the note in the text field, and put it back there if the request fails. */
async function submitNote(event) {
  event.preventDefault();
  const field = getElement("note-text");
  const text = field.value.trim();
  field.value = ""; // before the request, so that a second Enter sends no duplicate and the next note can be typed
  if (!text) return;
  const wasSent = await postRequest("command", { action: "note", text });
  if (!wasSent) {
    field.value = `${text} ${field.value}`.trim();
  }
}

/** Connect the page's controls to their handlers. */
function registerEventHandlers() {
  for (const button of actionButtons) {
    button.onclick = () => sendCommand(button.dataset.action);
  }
  for (const checkbox of blurCheckboxes) {
    checkbox.onchange = () => setBlur(checkbox.checked);
  }
  getElement("saliency").onchange = showPage;
  getElement("current-image").onload = handleImageLoad;
  getElement("next-image").onload = handleImageLoad;
  getElement("note").onsubmit = submitNote;
  getElement("acknowledge").onclick = () => postRequest("acknowledge", { seq: state.log.alarms.at(-1).seq });
  const stopDialog = getElement("stop-dialog");
  getElement("stop").onclick = () => {
    stopDialog.returnValue = "";
    stopDialog.showModal();
  };
  stopDialog.onclose = () => {
    if (stopDialog.returnValue === "stop") postRequest("stop", {});
  };
  addEventListener("hashchange", handleNavigation);
}

/** Replace `state` with the server's. If the request fails, keep it and set `isDisconnected`. */
async function fetchState() {
  const requestTimeMs = performance.now();
  try {
    state = await requestJson("api/state", null, POLL_TIMEOUT_MS);
  } catch {
    isDisconnected = true;
    return;
  }
  isDisconnected = false;
  if (requestTimeMs <= latestBlurChange.responseTimeMs) {
    state.is_blurred = latestBlurChange.isBlurred;
  }
}

/** Fetch and show the state every `POLL_INTERVAL_MS`, with at most one request in progress. Never resolves. */
async function pollState() {
  while (true) {
    const intervalElapsed = new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
    await fetchState();
    showPage();
    await intervalElapsed;
  }
}

registerEventHandlers();
handleNavigation();
await pollState();
