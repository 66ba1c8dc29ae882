export { typeormBackend, type TypeormBackendOptions } from './backends/sql/backend.js';
export { lockTablesMigration } from './backends/sql/migration.js';
