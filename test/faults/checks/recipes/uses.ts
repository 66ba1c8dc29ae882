import type { RecipeFact, RecipeName } from '../../history.js';

type Timed<Type> = Extract<RecipeFact, { type: Type }> & { at: number };

/** All that the history says about one call of a recipe. */
export interface Use extends Omit<Timed<'began'>, 'recipe'> {
  /** The simulation has more kinds of call than the fault suite. */
  recipe: string;
  worked?: Timed<'worked'>;
  returned?: Timed<'returned'>;
}

/** Whether the store kept its data between two times. The recipes promise nothing across a loss of it. */
export type Kept = (from: number, to: number) => boolean;

/** Judges the calls for one key. */
export type Rule = (uses: Use[], conditions: { kept: Kept }) => Generator<[at: number, text: string]>;

export const succeeded = ({ returned }: Use) => returned !== undefined && returned.code === undefined;
export const endOf = ({ returned }: Use) => returned?.at ?? Infinity;
export const lastSeen = ({ at, worked, returned }: Use) => returned?.at ?? worked?.at ?? at;
export const byStart = (uses: Use[]) => uses.filter(({ worked }) => worked).sort((a, b) => a.worked!.at - b.worked!.at);
export const only = (uses: Use[], name: RecipeName) => uses.filter(({ recipe }) => recipe === name);

export function usesOf(history: readonly { type: string }[]): Use[] {
  const uses = new Map<string, Use>();
  for (const entry of history as readonly (RecipeFact & { at: number })[]) {
    if (entry.type === 'began') uses.set(entry.call, { ...entry });
    else if (entry.type === 'worked') uses.get(entry.call)!.worked = entry;
    else if (entry.type === 'returned') uses.get(entry.call)!.returned = entry;
  }
  return [...uses.values()];
}
