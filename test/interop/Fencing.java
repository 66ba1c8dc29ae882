import java.util.Comparator;
import org.apache.curator.framework.CuratorFramework;
import org.apache.zookeeper.data.Stat;

public class Fencing {
  /** Call it once, right after taking a mutex, a write lock or the lead at lockPath. */
  public static long token(CuratorFramework client, String lockPath) throws Exception {
    String first = client.getChildren().forPath(lockPath).stream()
        .filter(name -> name.matches(".*(lock-|__WRIT__|__READ__)\\d{10}"))
        .min(Comparator.comparing(name -> name.substring(name.length() - 10)))
        .orElseThrow(() -> new IllegalStateException("The lock is lost"));
    Stat node = client.checkExists().forPath(lockPath + "/" + first);
    long session = client.getZookeeperClient().getZooKeeper().getSessionId();
    if (node == null || node.getEphemeralOwner() != session) throw new IllegalStateException("The lock is lost");
    return node.getCzxid() * 64;
  }
}
