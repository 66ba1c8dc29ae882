export type { RecipeName } from '../core/types/events.js';
export type { ElectOptions, Leadership } from './election.js';
export { LockRateLimitError } from './errors.js';
export type { ListRecipesOptions, RecipeState } from './inspection.js';
export type { Latch, LatchCallOptions, LatchOptions } from './latch.js';
export type { OnceOptions } from './once/once.js';
export type { RateLimitOptions } from './rate-limit/rate-limiter.js';
export type { Reservation } from './reservation.js';
export type { RecipeOptions } from './shared/recipe-call.js';
