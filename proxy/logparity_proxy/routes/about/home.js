// Whatever a user, a model or a server has written is only ever added as a text node.
const find = (id) => document.getElementById(id);

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

const row = (...cells) => element("tr", ...cells.map((cell) => element("td", cell)));

function percent(probability) {
  return probability < 0.001 ? "under 0.1%" : `${(100 * probability).toFixed(1)}%`;
}

// Paths are relative, so that the page also works under a gateway's prefix.
async function ask(path, body) {
  const key = find("key").value.trim();
  const reply = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) },
    body: body && JSON.stringify({ model: find("model").value, ...body }),
  });
  const answer = await reply.json().catch(() => ({}));
  if (reply.status === 401) find("login").hidden = false;
  if (!reply.ok) throw new Error(answer.error?.message ?? `${path} answered with HTTP ${reply.status}.`);
  return answer;
}

function reporting(action) {
  return async (event) => {
    event?.preventDefault();
    find("error").hidden = find("run").disabled = true;
    try {
      await action();
    } catch (error) {
      find("error").textContent = error.message;
      find("error").hidden = false;
    }
    find("run").disabled = false;
  };
}

async function showModels() {
  const names = (await ask("v1/models")).data.map((model) => model.id);
  find("model").replaceChildren(...names.map((name) => new Option(name, name)));
  find("login").hidden = true;
  document.querySelector("main").hidden = false;
  const [probed] = (await ask("capabilities")).models; // asking about another might load it
  if (probed) find("model").value = probed.id;
  await showRepairs();
}

async function showRepairs() {
  for (const id of ["server", "summary", "clauses", "tokens", "note", "bars"]) find(id).replaceChildren();
  const [model] = (await ask(`capabilities?model=${encodeURIComponent(find("model").value)}`)).models;
  find("server").textContent = `on ${model.backend} ${model.backend_version ?? ""}`;
  find("summary").append(...model.summary.map((sentence) => element("li", sentence)));
  const missed = Object.entries(model.clauses).filter(([, clause]) => clause.status !== "native");
  find("clauses").append(...missed.map(([id, clause]) => row(id, clause.status, clause.detail)));
}

function showBars(pairs) {
  const rows = pairs.sort((one, other) => other[1] - one[1]).map(([text, probability]) => {
    const bar = Object.assign(element("meter"), { value: probability });
    return row(JSON.stringify(text), percent(probability), bar);
  });
  find("bars").replaceChildren(...rows);
}

function showTokens(entries) {
  const buttons = entries.map(({ token, logprob, alternatives }) => {
    const button = element("button", token.replaceAll("\n", "↵"));
    button.style.background = `rgb(247 112 74 / ${Math.min(0.8, -(logprob ?? 0) / 10)})`;
    button.onclick = () => {
      for (const other of buttons) other.ariaPressed = other === button;
      find("note").textContent = logprob === null
        ? "Nothing comes before the first token, so it has no probability."
        : `${JSON.stringify(token)} has ${percent(Math.exp(logprob))}. The most likely tokens in its place:`;
      showBars(alternatives.map(([text, value]) => [text, Math.exp(value)]));
    };
    return button;
  });
  find("tokens").replaceChildren(...buttons);
  find("note").textContent = "Click a token for its alternatives. The darker it is, the less the model expected it.";
}

async function run() {
  for (const id of ["tokens", "note", "bars"]) find(id).replaceChildren();
  const prompt = find("prompt").value;
  const given = find("chat").checked ? { messages: [{ role: "user", content: prompt }] } : { prompt };
  const options = find("options").value.split("\n").filter((option) => option.trim());
  let reply;
  if (options.length) {
    reply = await ask("v1/choices", { ...given, options });
    const mass = reply.options.reduce((sum, option) => sum + Math.exp(option.counted_logprob), 0);
    find("note").textContent = `Together these hold ${percent(mass)} of the model's probability. Their shares of that:`;
    showBars(reply.options.map((option) => [option.text, option.probability]));
  } else if (given.messages) {
    reply = await ask("v1/chat/completions", { ...given, max_tokens: 32, temperature: 0, logprobs: true, top_logprobs: 5 });
    showTokens(reply.choices[0].logprobs.content.map((entry) => (
      { ...entry, alternatives: entry.top_logprobs.map((other) => [other.token, other.logprob]) }
    )));
  } else {
    reply = await ask("v1/completions", { ...given, echo: true, max_tokens: 8, temperature: 0, logprobs: 5 });
    const { tokens, token_logprobs, top_logprobs } = reply.choices[0].logprobs;
    showTokens(tokens.map((token, at) => (
      { token, logprob: token_logprobs[at], alternatives: Object.entries(top_logprobs[at] ?? {}) }
    )));
  }
  if (reply.logparity?.inexact) throw new Error(`This reply is flagged as inexact: ${reply.logparity.inexact.join(", ")}.`);
}

find("base").textContent = new URL("v1", location).href;
find("login").onsubmit = reporting(showModels);
find("model").onchange = reporting(showRepairs);
find("ask").onsubmit = reporting(run);
reporting(showModels)();
