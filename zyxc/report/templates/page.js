// The page is whole without this script. It only shows one plan, and one kernel of it, at a time.
"use strict";

const TOKENS = new RegExp(
  [
    /(?<comment>\/\*[^]*?\*\/|\/\/.*)/,
    /(?<keyword>\b(?:for|if|else|while|return|const|restrict|static|void)\b|^\s*#\s*\w+)/,
    /(?<literal>\b(?:0x[\da-f.]+(?:p[-+]?\d+)?|\d[\d.]*(?:e[-+]?\d+)?)[flu]*\b)/,
  ].map((part) => part.source).join("|"),
  "gim",
);

function colour(block) {
  const text = block.textContent;
  const pieces = document.createDocumentFragment();
  let done = 0;
  for (const match of text.matchAll(TOKENS)) {
    const span = document.createElement("span");
    span.className = Object.keys(match.groups).find((kind) => match.groups[kind]);
    span.textContent = match[0];
    pieces.append(text.slice(done, match.index), span);
    done = match.index + match[0].length;
  }
  block.replaceChildren(pieces, text.slice(done));
}

function choose(article, number) {
  for (const old of article.querySelectorAll(".chosen")) old.classList.remove("chosen");
  for (const each of article.querySelectorAll(`[data-kernel="${number}"], [data-for~="${number}"]`)) {
    each.classList.add("chosen");
  }
  for (const block of article.querySelectorAll(".chosen > .source")) colour(block);
  article.querySelector("aside").scrollTop = 0;

  const pane = article.querySelector(".graph");
  // Edges share lanes, and the last one drawn is the one that shows.
  pane.querySelector(".box").before(...pane.querySelectorAll(".edge.chosen"));
  const box = pane.querySelector(".box.chosen").getBoundingClientRect();
  const view = pane.getBoundingClientRect();
  if (box.top < view.top || box.bottom > view.bottom) {
    pane.scrollTop += box.top - view.top - view.height / 2;
  }
}

function show(index) {
  for (const name of ["article", "nav button"]) {
    document.querySelectorAll(name).forEach((each, at) => each.classList.toggle("shown", at === index));
  }
  const article = document.querySelector("article.shown");
  const first = article.querySelector(".times [data-kernel]") ?? article.querySelector(".box");
  if (first) choose(article, first.dataset.kernel);
}

function act(event) {
  const target = event.target.closest("[data-kernel], [data-plan]");
  if (target?.dataset.plan) show(Number(target.dataset.plan));
  else if (target) choose(target.closest("article"), target.dataset.kernel);
}

document.addEventListener("click", act);
document.addEventListener("keydown", (event) => event.key === "Enter" && act(event));
document.body.classList.add("scripted");
show(0);
