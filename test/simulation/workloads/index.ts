import { JOB_WORKLOADS } from './jobs.js';
import { LOCK_WORKLOADS } from './locks.js';
import { RECIPE_WORKLOADS } from './recipes.js';
import type { Workloads } from './steps.js';

/** A run picks a few kinds of work, and each of its processes repeats them. */
export const WORKLOADS: Workloads = { ...LOCK_WORKLOADS, ...RECIPE_WORKLOADS, ...JOB_WORKLOADS };
