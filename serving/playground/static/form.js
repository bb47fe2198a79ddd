// Between the form's controls and a request.
import { byId } from "./dom.js";
import { FieldError } from "./errors.js";
import { addImage, imageUrls } from "./images.js";
import { TypedJson } from "./notation.js";

const cards = () => [...byId("questions").children];
const nameOf = (card) => card.elements.name.value.trim();
const linesOf = (control) => control.value.split("\n").map((line) => line.trim()).filter(Boolean);

export function addQuestion(values = {}) {
  const card = byId("question").content.firstElementChild.cloneNode(true);
  const { type, remove } = card.elements;
  let number = cards().length + 1;
  while (cards().some((other) => nameOf(other) === `question_${number}`)) number += 1;
  for (const [field, value] of Object.entries({ name: `question_${number}`, ...values })) {
    card.elements[field].value = value;
  }
  const refresh = () => {
    card.ariaLabel = `Question ${nameOf(card)}`;
    for (const part of card.querySelectorAll("[data-types]")) part.hidden = !part.dataset.types.includes(type.value);
  };
  card.addEventListener("input", refresh);
  refresh();
  remove.addEventListener("click", () => {
    (card.nextElementSibling?.elements.name ?? byId("add-question")).focus();
    card.remove();
    byId("request").dispatchEvent(new Event("input"));
  });
  byId("questions").append(card);
  return card;
}

export function fillForm({ state, isJson = false, image, questions }) {
  byId("state").value = state;
  byId("state-is-json").checked = isJson;
  byId("images").replaceChildren();
  if (image) addImage(image(), "the example's screenshot");
  byId("questions").replaceChildren();
  for (const question of questions) addQuestion(question);
}

// Throws a FieldError for what cannot be sent at all. Everything else is the server's to judge.
export function readRequest() {
  const request = new Map([["state", readState()]]);
  if (imageUrls().length) request.set("images", imageUrls());
  const questions = new Map();
  for (const card of cards()) {
    const name = nameOf(card);
    if (!name) throw new FieldError(card.elements.name, "Give the question a name");
    if (questions.has(name)) throw new FieldError(card.elements.name, "Another question has this name");
    questions.set(name, readQuestion(card.elements));
  }
  return request.set("questions", questions);
}

function readState() {
  const text = byId("state").value;
  if (!text.trim() && imageUrls().length) return null;
  try {
    return byId("state-is-json").checked ? new TypedJson(text) : text;
  } catch (error) {
    throw new FieldError(byId("state"), `This is not valid JSON: ${error.message}`);
  }
}

function readQuestion(controls) {
  const type = controls.type.value;
  const question = new Map([["type", type]]);
  if (controls.instructions.value.trim()) question.set("instructions", controls.instructions.value);
  if (type === "choice") return question.set("criteria", readOptions(controls.criteria));
  if (type === "score") return question.set("criteria", linesOf(controls.criteria));
  const outcomes = ["true", "false"].map((key) => [key, controls[key].value.trim()]).filter(([, text]) => text);
  return outcomes.length ? question.set("criteria", new Map(outcomes)) : question;
}

function readOptions(control) {
  const options = new Map();
  for (const line of linesOf(control)) {
    const [, label, description = null] = line.match(/^(.*?)(?:\s*:\s+(.*))?$/s);
    if (options.has(label)) throw new FieldError(control, `The label “${label}” appears twice`);
    options.set(label, description);
  }
  return options;
}

// The control that an error's `loc` points at, or the Decide button.
export function controlAt([, field, name, ...rest] = []) {
  if (field === "state") return byId("state");
  if (field === "images") return byId("add-image");
  if (field !== "questions") return byId("decide");
  const controls = cards().find((card) => nameOf(card) === name)?.elements;
  if (!controls) return byId("add-question");
  if (rest[0] === "type") return controls.type;
  return rest[1] === "criteria" && controls.type.value !== "noul" ? controls.criteria : controls.instructions;
}
