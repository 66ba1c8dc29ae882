import { describe } from 'vitest';
import { describeSuite } from './describe-store.js';
import { describeFieldCases } from './field-cases.js';
import { memory } from './stores/memory.js';

describe('memory', () => {
  describeSuite(memory);
  describeFieldCases(memory);
});
