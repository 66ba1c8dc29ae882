import { createHash } from 'node:crypto';

/** The same choices for the same seed, on every machine. */
export class Random {
  private draws = 0;

  constructor(private readonly seed: string) {}

  between(least: number, most: number): number {
    const bits = createHash('sha256').update(`${this.seed}/${this.draws++}`).digest().readUInt32BE();
    return least + (bits / 2 ** 32) * (most - least);
  }

  pick<T>(choices: readonly T[]): T {
    return choices[Math.floor(this.between(0, choices.length))]!;
  }

  shuffle<T>(items: readonly T[]): T[] {
    const ranked = items.map((item) => ({ item, rank: this.between(0, 1) }));
    return ranked.sort((a, b) => a.rank - b.rank).map(({ item }) => item);
  }
}
