import { fileURLToPath } from 'node:url';
import { ensureInstalled } from '../scripts/prepare.mjs';

ensureInstalled(fileURLToPath(new URL('.', import.meta.url)));
