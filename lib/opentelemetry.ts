export { instrumentLocks, type LockTelemetryOptions } from './opentelemetry/instrument.js';
export { LockTelemetryModule } from './opentelemetry/lock-telemetry.module.js';
