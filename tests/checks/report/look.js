// Usage: node look.js PAGE.html [SCREENSHOT.png [light|dark [HEIGHT]]]
// Prints the seconds from the start of loading to the first frame after the page is drawn.
import process from "node:process";
import { launch, open } from "./browser.js";

const [file, screenshot, colorScheme = "light", height] = process.argv.slice(2);
const browser = await launch();
const { page, problems } = await open(browser, file, { colorScheme });
const painted = () => new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now()))));
console.log((await page.evaluate(painted)) / 1000);
const clip = height && { x: 0, y: 0, width: page.viewportSize().width, height: Number(height) };
if (screenshot) await page.screenshot({ path: screenshot, fullPage: true, clip });
await browser.close();
if (problems.length > 0) throw new Error(problems.join("\n"));
