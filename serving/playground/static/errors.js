// Errors, shown beside the control that they are about.
import { element } from "./dom.js";

export class FieldError extends Error {
  constructor(control, message) {
    super(message);
    this.control = control;
  }
}

export function showError({ control, message }) {
  const text = message[0].toUpperCase() + message.slice(1);
  control.closest(".field").append(element("p", { id: "error", className: "error", role: "alert" }, text));
  control.setAttribute("aria-describedby", "error");
  if (control.type !== "submit") control.setAttribute("aria-invalid", "true");
  control.focus();
}

export function clearError() {
  document.getElementById("error")?.remove();
  const control = document.querySelector("[aria-describedby=error]");
  control?.removeAttribute("aria-describedby");
  control?.removeAttribute("aria-invalid");
}
