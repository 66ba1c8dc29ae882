import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.concurrent.TimeUnit;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.ExponentialBackoffRetry;

/** The twin of worker.ts for Curator. Arguments: servers, key, callers, process index, counter file. */
public class CuratorWorker {
  static long allSections, sections, holderChanges, unserved;
  static double longestWaitMs;

  static double nowMs() {
    return System.nanoTime() / 1e6;
  }

  public static void main(String[] args) throws Exception {
    CuratorFramework client = CuratorFrameworkFactory.newClient(args[0], new ExponentialBackoffRetry(1000, 3));
    client.start();
    client.blockUntilConnected();
    FileChannel counter = FileChannel.open(Path.of(args[4]), StandardOpenOption.READ, StandardOpenOption.WRITE);
    System.out.println("ready");
    String[] window = new BufferedReader(new InputStreamReader(System.in)).readLine().split(" ");
    double fromMs = Double.parseDouble(window[0]), toMs = Double.parseDouble(window[1]);

    Thread[] callers = new Thread[Integer.parseInt(args[2])];
    for (int index = 0; index < callers.length; index++) {
      int id = Integer.parseInt(args[3]) * callers.length + index + 1;
      InterProcessMutex mutex = new InterProcessMutex(client, "/curator/" + args[1]);
      callers[index] = new Thread(() -> call(mutex, counter, id, fromMs, toMs));
      callers[index].start();
    }
    for (Thread caller : callers) caller.join();
    System.out.println(allSections + " " + sections + " " + holderChanges + " " + longestWaitMs + " " + unserved);
  }

  static void call(InterProcessMutex mutex, FileChannel counter, int id, double fromMs, double toMs) {
    boolean served = false;
    ByteBuffer bytes = ByteBuffer.allocate(8);
    try {
      for (double askedAtMs = nowMs(); askedAtMs < toMs; askedAtMs = nowMs()) {
        if (!mutex.acquire(30, TimeUnit.SECONDS)) throw new IllegalStateException("waited 30 s");
        double now = nowMs();
        synchronized (CuratorWorker.class) {
          if (now >= fromMs) longestWaitMs = Math.max(longestWaitMs, Math.min(now, toMs) - askedAtMs);
        }
        if (now < toMs) {
          counter.read(bytes.clear(), 0);
          boolean changed = bytes.getInt(4) != id;
          counter.write(bytes.putInt(0, bytes.getInt(0) + 1).putInt(4, id).clear(), 0);
          served |= now >= fromMs;
          count(now >= fromMs, changed);
        }
        mutex.release();
      }
    } catch (Exception error) {
      error.printStackTrace();
      System.exit(1);
    }
    synchronized (CuratorWorker.class) {
      if (!served) unserved++;
    }
  }

  static synchronized void count(boolean measured, boolean changed) {
    allSections++;
    if (measured) sections++;
    if (measured && changed) holderChanges++;
  }
}
