import js from "@eslint/js";
import { defineConfig, globalIgnores } from "eslint/config";
import globals from "globals";

const BROWSER_FILES = ["node/fedledger_node/web/static/**/*.js"];

export default defineConfig([
  globalIgnores([".venv*/", "build/", "dist/", "fedledger-demo*/"]),
  js.configs.recommended,
  {
    files: BROWSER_FILES,
    languageOptions: { globals: globals.browser },
    // The pages omit keys from an object by destructuring them beside a rest pattern.
    rules: { "no-unused-vars": ["error", { ignoreRestSiblings: true }] },
  },
  { ignores: BROWSER_FILES, languageOptions: { globals: globals.nodeBuiltin } },
]);
