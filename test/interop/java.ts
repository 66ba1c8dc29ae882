import { execFile } from 'node:child_process';
import { once } from 'node:events';
import { delimiter, join } from 'node:path';
import { createInterface } from 'node:readline';
import { promisify } from 'node:util';
import { classPath, spawnSupervised, tempDir } from '../support/index.js';

const JARS = classPath('curator-recipes', 'curator-framework', 'curator-client', 'zookeeper', 'guava', 'slf4j-nop');

export type Recipe = 'mutex' | 'read' | 'write' | 'leader' | 'semaphore-mutex' | `semaphore:${number}`;

/** Compiles and starts Peer.java, which runs the real Curator. */
export async function startJava(servers: string) {
  const classes = tempDir('java');
  const sources = ['Peer.java', 'Fencing.java'].map((name) => join(__dirname, name));
  await promisify(execFile)('javac', ['-nowarn', '-cp', JARS, '-d', classes.path, ...sources]);
  const flags = ['-XX:+UseSerialGC', '-XX:TieredStopAtLevel=1', '-XX:-UsePerfData'];
  const child = spawnSupervised('java', [...flags, '-cp', JARS + delimiter + classes.path, 'Peer', servers], {
    stdio: ['pipe', 'pipe', 'inherit'],
  });
  const closed = once(child, 'close');
  const answers = new Map<string, (answer: string) => void>();
  createInterface(child.stdout!).on('line', (line) => {
    const [request, ...words] = line.split(' ');
    answers.get(request!)?.(words.join(' '));
  });
  let holders = 0;

  /** A Java thread. */
  const holder = () => {
    const name = holders++;
    const send = async (...words: (string | number)[]): Promise<string> => {
      const request = String(answers.size);
      const answered = new Promise<string>((resolve) => answers.set(request, resolve));
      child.stdin!.write(`${[request, name, ...words].join(' ')}\n`);
      const answer = await Promise.race([answered, closed.then(() => 'error: Java has ended')]);
      if (answer.startsWith('error')) throw new Error(answer);
      return answer;
    };
    return {
      acquire: async (recipe: Recipe, path: string, waitMs = 30_000) =>
        (await send('acquire', recipe, path, waitMs)) === 'true',
      release: () => send('release'),
      token: async () => BigInt(await send('token')),
      leaderOf: (path: string) => send('leader', path),
      /** Adds one to the number in the file, under the lock. Gives the number that it read, and its token. */
      async increment(recipe: Recipe, path: string, file: string): Promise<[number, bigint]> {
        const [count, token] = (await send('increment', recipe, path, file)).split(' ');
        return [Number(count), BigInt(token!)];
      },
    };
  };
  const stop = async (): Promise<void> => {
    child.kill('SIGKILL');
    await closed;
    classes.remove();
  };
  return { holder, stop };
}
