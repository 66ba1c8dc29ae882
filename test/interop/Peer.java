import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.leader.LeaderSelector;
import org.apache.curator.framework.recipes.leader.LeaderSelectorListenerAdapter;
import org.apache.curator.framework.recipes.locks.InterProcessLock;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.framework.recipes.locks.InterProcessReadWriteLock;
import org.apache.curator.framework.recipes.locks.InterProcessSemaphoreMutex;
import org.apache.curator.framework.recipes.locks.InterProcessSemaphoreV2;
import org.apache.curator.framework.recipes.locks.Lease;
import org.apache.curator.retry.ExponentialBackoffRetry;

/**
 * Takes Curator's locks on command. A line on standard input is "request holder command arguments...", and is
 * answered by "request result". Each holder is a thread, since Curator's locks belong to threads.
 */
public class Peer {
  private static CuratorFramework client;

  public static void main(String[] args) throws Exception {
    client = CuratorFrameworkFactory.newClient(args[0], new ExponentialBackoffRetry(100, 5));
    client.start();
    client.blockUntilConnected();
    Map<String, Holder> holders = new HashMap<>();
    BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line; (line = input.readLine()) != null; ) {
      String[] words = line.split(" ");
      Holder holder = holders.computeIfAbsent(words[1], name -> new Holder());
      holder.thread.execute(() -> {
        Object result;
        try {
          result = holder.obey(words);
        } catch (Exception error) {
          result = "error " + error;
        }
        System.out.println(words[0] + " " + result);
      });
    }
    System.exit(0);
  }

  private static class Holder {
    final ExecutorService thread = Executors.newSingleThreadExecutor();
    AutoCloseable held;
    String path;

    Object obey(String[] words) throws Exception {
      switch (words[2]) {
        case "acquire":
          return acquire(words[3], words[4], Long.parseLong(words[5]));
        case "release":
          held.close();
          return true;
        case "token":
          return Fencing.token(client, path);
        case "leader":
          return selector(words[3], new CountDownLatch(0), new CountDownLatch(0)).getLeader().getId();
        case "increment":
          acquire(words[3], words[4], 60_000);
          try {
            Path file = Path.of(words[5]);
            int count = Integer.parseInt(Files.readString(file));
            Thread.sleep(1);
            Files.writeString(file, String.valueOf(count + 1));
            return count + " " + (words[3].startsWith("semaphore") ? 0 : Fencing.token(client, path));
          } finally {
            held.close();
          }
        default:
          throw new IllegalArgumentException(words[2]);
      }
    }

    boolean acquire(String recipe, String path, long waitMs) throws Exception {
      this.path = path;
      if (recipe.equals("leader")) {
        CountDownLatch leads = new CountDownLatch(1);
        CountDownLatch resigns = new CountDownLatch(1);
        LeaderSelector selector = selector(path, leads, resigns);
        selector.start();
        held = resigns::countDown;
        if (leads.await(waitMs, TimeUnit.MILLISECONDS)) return true;
        selector.close();
        return false;
      }
      if (recipe.startsWith("semaphore:")) {
        int permits = Integer.parseInt(recipe.split(":")[1]);
        Lease lease = new InterProcessSemaphoreV2(client, path, permits).acquire(waitMs, TimeUnit.MILLISECONDS);
        held = lease;
        return lease != null;
      }
      InterProcessLock lock = lock(recipe, path);
      held = lock::release;
      return lock.acquire(waitMs, TimeUnit.MILLISECONDS);
    }
  }

  private static InterProcessLock lock(String recipe, String path) {
    switch (recipe) {
      case "mutex":
        return new InterProcessMutex(client, path);
      case "read":
        return new InterProcessReadWriteLock(client, path).readLock();
      case "write":
        return new InterProcessReadWriteLock(client, path).writeLock();
      case "semaphore-mutex":
        return new InterProcessSemaphoreMutex(client, path);
      default:
        throw new IllegalArgumentException(recipe);
    }
  }

  private static LeaderSelector selector(String path, CountDownLatch leads, CountDownLatch resigns) {
    LeaderSelector selector = new LeaderSelector(client, path, new LeaderSelectorListenerAdapter() {
      @Override
      public void takeLeadership(CuratorFramework unused) throws Exception {
        leads.countDown();
        resigns.await();
      }
    });
    selector.setId("java-service");
    return selector;
  }
}
