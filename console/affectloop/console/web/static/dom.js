/**
 * @file Helpers for the DOM, number formats and HTTP requests.
 *
 * Text from users and files always enters the page as text nodes, never as markup.
 */

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const DEFAULT_TIMEOUT_MS = 60_000;
const STATUS_NO_CONTENT = 204;

/** Return the element with this `id`. */
export function getElement(id) {
  return document.getElementById(id);
}

/** Set the `attributes` of `element`, append `children` (elements or text), and return it. */
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

/** Create an HTML element with `attributes` and `children` (elements or text). */
export function createHtmlElement(tagName, attributes = {}, ...children) {
  return populateElement(document.createElement(tagName), attributes, children);
}

/** Create an SVG element with `attributes` and `children` (elements or text). */
export function createSvgElement(tagName, attributes = {}, ...children) {
  return populateElement(document.createElementNS(SVG_NAMESPACE, tagName), attributes, children);
}

/** Set the text of the element with this `id`. Unchanged text is not replaced, so a selection in it survives. */
export function setText(id, text) {
  const element = getElement(id);
  if (element.textContent !== text) {
    element.textContent = text;
  }
}

/** Format `timeS`, in seconds, as in "2:05". */
export function formatMinutesSeconds(timeS) {
  const minutes = Math.floor(timeS / 60);
  const seconds = Math.floor(timeS % 60);
  return `${minutes}:${String(seconds).padStart(2, "0")}`;
}

/** Format `value` with its sign and two decimals, as in "+0.25". */
export function formatSigned(value) {
  const sign = value < 0 ? "−" : "+";
  return sign + Math.abs(value).toFixed(2);
}

/**
 * Send a GET request to `path`, or a POST request if there is a `body`, which is sent as JSON.
 *
 * @returns {Promise<*>} The response's JSON, or null if it has no content.
 * @throws {Error} With the server's message if the status is an error, or after `timeoutMs`.
 */
export async function requestJson(path, body, timeoutMs = DEFAULT_TIMEOUT_MS) {
  const options = { signal: AbortSignal.timeout(timeoutMs) };
  if (body) {
    options.method = "POST";
    options.headers = { "Content-Type": "application/json" };
    options.body = JSON.stringify(body);
  }
  const response = await fetch(path, options);
  if (!response.ok) {
    const { detail } = await response.json();
    throw new Error(detail);
  }
  return response.status === STATUS_NO_CONTENT ? null : response.json();
}
