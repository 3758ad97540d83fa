#!/usr/bin/env node
// Gives npm's solc-js the command-line interface that py-solc-x expects of the native compiler.
import fs from "node:fs";

import solc from "solc";

const STDIN = 0;

function readImport(path) {
  return { contents: fs.readFileSync(new URL(import.meta.resolve(path)), "utf8") };
}

if (process.argv.includes("--version")) {
  console.log(`Version: ${solc.version()}`);
} else {
  console.log(solc.compile(fs.readFileSync(STDIN, "utf8"), { import: readImport }));
}
