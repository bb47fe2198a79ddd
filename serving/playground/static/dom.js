export const byId = (id) => document.getElementById(id);

// Children are appended as nodes or text, never parsed as HTML.
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}
