/**
 * @file The views of the stored sessions and of the image library.
 *
 * The library's search is stored in the URL's fragment, so it survives a reload. Its parameters are `image` or `text`
 * (the query), `feeling` (the weight of valence), `whose` (a participant id, or "*" for all) and `count`.
 */
import { createHtmlElement, formatSigned, getElement, requestJson, setText } from "./dom.js";

const PAGE_SIZE = 60;
const MAX_RESULT_COUNT = 1000;
const DEFAULT_VALENCE_WEIGHT = "0.75";
const ALL_PARTICIPANTS = "*";

let latestRequestNumber = 0;

/** Fetch the stored sessions and list them. */
export async function showSessions() {
  const sessions = await requestJson("api/sessions").catch(() => []);
  setText("sessions-hint", sessions.length ? "" : "There is no session in session.folder yet.");
  getElement("sessions").replaceChildren(...sessions.map(createSessionRow));
}

/** Create the table row of a `session` from `api/sessions`. */
function createSessionRow(session) {
  const startTime = session.started.slice(0, "YYYY-MM-DDThh:mm".length).replace("T", " ");
  const descriptions = [];
  if (session.participant) descriptions.push(session.participant);
  if (session.simulated) descriptions.push("SIMULATED");
  if (session.replay_of) descriptions.push("replay");
  const hasEnded = session.state !== "running";
  const reportUrl = `api/sessions/${encodeURIComponent(session.id)}/report`;
  const contents = [
    startTime,
    descriptions.join(", "),
    hasEnded ? session.trials : "",
    session.policy ?? "fixed order",
    hasEnded ? session.state : "running or crashed",
    createHtmlElement("a", { href: reportUrl, target: "_blank" }, "Report"),
  ];
  const cells = contents.map((content) => createHtmlElement("td", {}, content));
  return createHtmlElement("tr", {}, ...cells);
}

/** Return the search parameters in the URL's fragment. */
function getSearchParameters() {
  const [, queryString] = location.hash.split("?");
  return new URLSearchParams(queryString);
}

/** Apply `changes` to the search parameters, which starts a new search. An empty value removes its parameter. */
function updateSearch(changes) {
  const parameters = getSearchParameters();
  for (const [name, value] of Object.entries(changes)) {
    if (value) {
      parameters.set(name, value);
    } else {
      parameters.delete(name);
    }
  }
  location.hash = `library?${parameters}`;
}

/** Create a button with an image's thumbnail, name and `caption`. A click searches for similar images. */
function createTile(imageName, caption, className = "") {
  const thumbnailUrl = `library/pictures/${encodeURIComponent(imageName)}/thumbnail`;
  const button = createHtmlElement(
    "button",
    { class: className, title: imageName },
    createHtmlElement("img", { src: thumbnailUrl, alt: "", loading: "lazy" }),
    createHtmlElement("span", {}, imageName),
    createHtmlElement("span", { class: "hint" }, caption),
  );
  button.onclick = () => updateSearch({ image: imageName, text: "", count: "" });
  return button;
}

/** Fetch the first `count` images of the library, and return `{hint, tiles}`. */
async function fetchLibraryTiles({ count = PAGE_SIZE }) {
  const { pictures: imageNames, total } = await requestJson(`library/pictures?count=${count}`);
  return {
    hint: `${total.toLocaleString()} pictures. Click one to find others like it.`,
    tiles: imageNames.map((imageName) => createTile(imageName, "")),
  };
}

/** Convert the search parameters to the query string of `library/search`. */
function buildSearchQuery({ image, text, feeling = DEFAULT_VALENCE_WEIGHT, whose, count = PAGE_SIZE }) {
  const query = new URLSearchParams(image ? { image } : { text });
  if (whose === ALL_PARTICIPANTS) {
    query.set("pooled", true);
  } else if (whose) {
    query.set("participant", whose);
  }
  query.set("feeling", feeling);
  query.set("k", count);
  return query;
}

/** Search the library with `parameters`, and return `{hint, tiles}`. A query image is the first tile. */
async function fetchSearchTiles(parameters) {
  const response = await requestJson(`library/search?${buildSearchQuery(parameters)}`);
  const tiles = response.results.map(({ image, valence, score }) =>
    createTile(image, `valence ${formatSigned(valence)} · score ${score.toFixed(2)}`),
  );
  if (parameters.image) {
    tiles.unshift(createTile(parameters.image, `valence ${formatSigned(response.valence)} · the query`, "query"));
  }
  let hint = "Best first.";
  if (response.trials) {
    const simulatedLabel = response.simulated ? "SIMULATED " : "";
    hint += ` With ${response.trials} ${simulatedLabel}decoded trials.`;
  }
  return { hint, tiles };
}

/** Return `{hint, tiles}` for the search `parameters`. After an error, the hint is its message. */
async function fetchTiles(parameters) {
  try {
    if (parameters.image || parameters.text) return await fetchSearchTiles(parameters);
    return await fetchLibraryTiles(parameters);
  } catch (error) {
    return { hint: error.message, tiles: [] };
  }
}

/** Fill the list that selects whose decoded trials the search uses. */
function showParticipantOptions(participants, selectedValue) {
  const createOption = (text, value) => new Option(text, value, false, value === selectedValue);
  getElement("participant-select").replaceChildren(
    createOption("No brain data", ""),
    createOption("Everybody's trials", ALL_PARTICIPANTS),
    ...participants.map(({ participant }) => createOption(participant, participant)),
  );
}

/** Run the search in the URL's fragment and show its results, unless a later search has started by then. */
export async function showLibrary() {
  latestRequestNumber += 1;
  const requestNumber = latestRequestNumber;
  const parameters = Object.fromEntries(getSearchParameters());
  getElement("search-text").value = parameters.text ?? "";
  getElement("valence-weight").value = parameters.feeling ?? DEFAULT_VALENCE_WEIGHT;
  getElement("valence-weight").disabled = !parameters.image;
  const tilesRequest = fetchTiles(parameters);
  const participantsRequest = requestJson("library/participants").catch(() => []);
  const { hint, tiles } = await tilesRequest;
  const participants = await participantsRequest;
  if (requestNumber !== latestRequestNumber) return;

  showParticipantOptions(participants, parameters.whose);
  setText("library-hint", hint);
  const grid = getElement("image-grid");
  grid.replaceChildren(...tiles);
  if (!parameters.count) {
    grid.parentNode.scrollTo(0, 0); // only "More" sets `count`, and it keeps the scroll position
  }
}

/** Search for the text in the search field, instead of the default action of `event`. */
function submitTextSearch(event) {
  event.preventDefault();
  const text = getElement("search-text").value.trim();
  updateSearch({ text, image: "", count: "" });
}

/** Repeat the search with one more page of results. */
function requestMoreResults() {
  const currentCount = Number(getSearchParameters().get("count") ?? PAGE_SIZE);
  updateSearch({ count: Math.min(MAX_RESULT_COUNT, currentCount + PAGE_SIZE) });
}

getElement("search").onsubmit = submitTextSearch;
getElement("search-text").onkeydown = (event) => {
  if (event.key === "Enter") submitTextSearch(event);
};
getElement("valence-weight").onchange = (event) => updateSearch({ feeling: event.target.value });
getElement("participant-select").onchange = (event) => updateSearch({ whose: event.target.value });
getElement("show-all").onclick = () => updateSearch({ image: "", text: "", count: "" });
getElement("show-more").onclick = requestMoreResults;
