// The request's images: chosen, dropped or pasted.
import { byId, element } from "./dom.js";
import { FieldError, showError } from "./errors.js";

const changed = () => byId("request").dispatchEvent(new Event("input"));

export const imageUrls = () => [...byId("images").querySelectorAll("img")].map((image) => image.src);

export function addImage(url, name) {
  const remove = element("button", { type: "button", className: "remove", ariaLabel: `Remove ${name}` }, "×");
  const item = element("li", {}, element("img", { src: url, alt: name }), remove);
  remove.addEventListener("click", () => {
    item.remove();
    byId("add-image").focus();
    changed();
  });
  byId("images").append(item);
}

function readAsDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

async function addFiles(files) {
  for (const file of [...files]) {
    const url = file.type.startsWith("image/") && (await readAsDataUrl(file).catch(() => null));
    if (url) addImage(url, file.name);
    changed();
    if (!url) return showError(new FieldError(byId("add-image"), `Cannot read ${file.name} as an image`));
  }
}

export function listenForImages() {
  byId("add-image").addEventListener("click", () => byId("files").click());
  byId("files").addEventListener("change", ({ target }) => {
    addFiles(target.files);
    target.value = "";
  });
  document.addEventListener("paste", (event) => {
    // Cells copied from a spreadsheet come as both text and a picture: in a text field, the text is meant.
    const textIsMeant = event.clipboardData.types.includes("text/plain") && event.target.matches?.("input, textarea");
    if (!event.clipboardData.files.length || textIsMeant) return;
    event.preventDefault();
    addFiles(event.clipboardData.files);
  });
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dragging", type === "dragover");
      if (type === "drop") addFiles(event.dataTransfer.files);
    });
  }
}
