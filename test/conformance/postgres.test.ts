import { describeStore } from './describe-store.js';
import { describeFieldAndHeapCases } from './field-cases.js';
import { postgres } from './stores/sql.js';

describeStore(postgres, describeFieldAndHeapCases);
