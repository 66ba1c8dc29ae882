import com.thoughtworks.xstream.XStream;
import java.lang.reflect.Field;
import org.apache.jmeter.NewDriver;
import org.apache.jmeter.save.SaveService;
import org.apache.jmeter.util.JMeterUtils;

/**
 * Starts Debian's JMeter 2.13, which by itself cannot load any plan: Debian pairs it with a later XStream, which reads
 * only the classes that it was told to allow. Apache's own downloads do not need this.
 */
public class DebianJMeter {
  public static void main(String[] args) throws Exception {
    String home = System.getProperty("jmeter.home");
    JMeterUtils.setJMeterHome(home);
    JMeterUtils.loadJMeterProperties(home + "/bin/jmeter.properties");
    Field planReader = SaveService.class.getDeclaredField("JMXSAVER");
    planReader.setAccessible(true);
    ((XStream) planReader.get(null)).allowTypesByWildcard(new String[] {"org.apache.jmeter.**", "org.apache.jorphan.**"});
    NewDriver.main(args);
  }
}
