// The server renders all that is saved. This follows the one answer that is still being written.
const $ = selector => document.querySelector(selector);
const tabs = new BroadcastChannel("chat");
let source, retry, refreshes = 0;

function follow() {
  source?.close();
  const live = $("#live");
  if (!live) return;
  if (!live.dataset.events) return refreshSoon();
  let turn = live.appendChild(document.createElement("div"));
  const add = kind => turn.appendChild(Object.assign(document.createElement("p"), {className: kind}));

  // If the link drops, an EventSource rejoins by itself, after the last event that it got.
  source = new EventSource(live.dataset.events);
  source.onerror = ({target}) => target.readyState === EventSource.CLOSED && refreshSoon();
  source.onmessage = ({data}) => keepingInView(() => {
    const event = JSON.parse(data);
    // append() takes a string as text, so the model's markup stays text.
    if (event.type === "text") (turn.querySelector(".assistant") ?? add("assistant")).append(event.text);
    if (event.type === "tool" && event.state === "called") add("tool").append(event.name);
    if (event.type === "restart") turn.replaceChildren();
    if (event.type === "turn") turn = live.appendChild(document.createElement("div"));
    if (event.type === "end" || event.type === "error") {
      source.close();
      if (event.error === "StoreError") refreshSoon(); else refresh();
    }
  });
}

function keepingInView(change) {
  const atEnd = innerHeight + scrollY >= document.body.scrollHeight - 80;
  change();
  if (atEnd) scrollTo(0, document.body.scrollHeight);
}

function refreshSoon() {
  clearTimeout(retry);
  retry = setTimeout(refresh, 1000);
}

async function refresh() {
  const mine = ++refreshes;
  try {
    const response = await fetch(location.pathname);
    if (response.redirected) return location.reload();  // The session has ended.
    if (!response.ok) return refreshSoon();
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (mine !== refreshes) return;
    keepingInView(() => page.querySelectorAll("[data-swap]").forEach(part => $(`#${part.id}`).replaceWith(part)));
    follow();
  } catch {
    refreshSoon();
  }
}

addEventListener("submit", async event => {
  const {target: form, submitter} = event;
  if (!form.matches("[data-fetch]")) return;
  event.preventDefault();
  const body = new FormData(form, submitter);
  submitter.disabled = true;
  const url = submitter.getAttribute("formaction") ?? form.action;
  const response = await fetch(url, {method: "POST", body, redirect: "manual"}).catch(() => null);
  const taken = response?.ok || response?.type === "opaqueredirect";
  const explained = [400, 409].includes(response?.status);
  $("#notice").textContent = taken ? "" : explained ? await response.text() : "That did not get through. Please try again.";
  if (!taken) submitter.disabled = false;
  if (submitter.id === "stop") return;  // The run's last event follows.
  if (taken && form.id === "ask") form.reset();
  tabs.postMessage("changed");
  await refresh();
  scrollTo(0, document.body.scrollHeight);
  $("textarea").focus();
});

$("textarea").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("#send")?.click();
};
tabs.onmessage = refresh;
follow();
scrollTo(0, document.body.scrollHeight);
