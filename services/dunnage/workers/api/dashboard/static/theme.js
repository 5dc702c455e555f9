// Light or dark: as the system is, until the reader picks one.

import { $ } from "./dom.js";

const KEY = "dunnage-theme";
const system = matchMedia("(prefers-color-scheme: dark)");

export function watchTheme(changed) {
  const isDark = () => (localStorage.getItem(KEY) ?? (system.matches ? "dark" : "light")) === "dark";
  const apply = () => {
    document.documentElement.classList.toggle("dark", isDark());
    $("theme").setAttribute("aria-pressed", isDark());
    changed();
  };
  $("theme").addEventListener("click", () => {
    localStorage.setItem(KEY, isDark() ? "light" : "dark");
    apply();
  });
  system.addEventListener("change", apply);
  apply();
}
