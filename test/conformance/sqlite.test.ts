import { describeStore } from './describe-store.js';
import { describeFieldAndHeapCases } from './field-cases.js';
import { sqlite } from './stores/sql.js';

describeStore(sqlite, describeFieldAndHeapCases);
