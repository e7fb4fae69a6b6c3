// Print each trial's valence from the console's WebSocket, without any package.
// Usage: node listen.mjs [CONSOLE_URL]
const NORMAL_CLOSURE = 1000; // the console closes the socket with this code when the session ends
const RECONNECT_DELAY_MS = 500;

const consoleUrl = process.argv[2] ?? "http://127.0.0.1:5650";
const webSocketUrl = consoleUrl.replace("http", "ws");
let lastEvent = null;

function openSocket() {
  const resumeQuery = lastEvent ? `&session=${lastEvent.session}&after=${lastEvent.seq}` : "";
  const socket = new WebSocket(`${webSocketUrl}/events?topic=valence${resumeQuery}`);
  let reconnectTimer; // a failure can fire both "error" and "close"

  function scheduleReconnect({ code }) {
    if (code !== NORMAL_CLOSURE) reconnectTimer ??= setTimeout(openSocket, RECONNECT_DELAY_MS);
  }

  socket.onmessage = (message) => {
    lastEvent = JSON.parse(message.data);
    console.log(lastEvent.trial, lastEvent.p_positive);
  };
  socket.onerror = scheduleReconnect;
  socket.onclose = scheduleReconnect;
}

openSocket();
