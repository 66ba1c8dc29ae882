import java.io.File;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.zookeeper.ZooDefs;
import org.apache.zookeeper.server.DataTree;
import org.apache.zookeeper.server.persistence.FileTxnSnapLog;

/** Writes a snapshot into the directory args[0], in which the nodes args[1...] have three sequence numbers left. */
public class Exhaust {
  public static void main(String[] args) throws Exception {
    DataTree tree = new DataTree();
    for (int index = 1; index < args.length; index++) {
      tree.createNode(args[index], new byte[0], ZooDefs.Ids.OPEN_ACL_UNSAFE, 0, -1, 0, 0);
    }
    for (int index = 1; index < args.length; index++) tree.getNode(args[index]).stat.setCversion(Integer.MAX_VALUE - 3);
    File directory = new File(args[0]);
    new FileTxnSnapLog(directory, directory).save(tree, new ConcurrentHashMap<>(), true);
    System.exit(0);
  }
}
