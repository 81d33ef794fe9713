// One line at the top of the page, for what goes wrong outside a form.

const notice = document.getElementById("notice");

export const UNREACHABLE = "The service cannot be reached.";

export function showNotice(text) {
  notice.textContent = text;
  notice.hidden = false;
}

export function hideNotice(text) {
  if (notice.textContent === text) notice.hidden = true;
}

// A proxy may answer in its own words, in place of the API's problem.
export function detailOf(status, body) {
  try {
    return JSON.parse(body).detail;
  } catch {
    return status ? `The request failed with status ${status}.` : UNREACHABLE;
  }
}

notice.addEventListener("click", () => (notice.hidden = true));
