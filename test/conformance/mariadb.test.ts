import { describeStore } from './describe-store.js';
import { describeFieldAndHeapCases } from './field-cases.js';
import { mariadb } from './stores/sql.js';

describeStore(mariadb, describeFieldAndHeapCases);
