import { rateLimit } from './rate-limit.js';
import { reservation } from './reservation.js';
import { barrier, latch, once, tick } from './shared-rules.js';
import type { Kept, Use } from './uses.js';

const RULES = { once, tick, 'rate-limit': rateLimit, reservation, latch, barrier };

export type RuleName = keyof typeof RULES;

/** Judges each key by the rule that the first word of its calls names. */
export function* breachesOf(
  uses: readonly Use[],
  kept: Kept,
): Generator<{ check: RuleName; at: number; text: string }> {
  const byKey = new Map<string, Use[]>();
  for (const use of uses) byKey.set(use.key, [...(byKey.get(use.key) ?? []), use]);
  for (const ofKey of byKey.values()) {
    const check = ofKey[0]!.recipe.split(' ')[0] as RuleName;
    for (const [at, text] of RULES[check](ofKey, { kept })) yield { check, at, text };
  }
}
