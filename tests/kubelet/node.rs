//! A node with a real kubelet, containerd and the bridge plugin, in namespaces. The lab's own
//! network namespace routes between the nodes.

use std::{
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
use lab::{
    Daemon, Family, Machine,
    address::{self, API_SERVER, pod_subnet},
    output_of,
};
use serde_json::json;

use crate::cgroups::Cgroups;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    CgroupV1,
    /// With no controllers, which the machine's own hierarchies hold.
    CgroupV2,
}

pub struct Node {
    pub name: String,
    pub address: IpAddr,
    // The processes must end before their cgroups can go.
    pub init: Daemon,
    _cgroups: Cgroups,
    /// The node's network namespace.
    pub network: Machine,
}

impl Node {
    /// `cluster` is the folder of the `kubeconfig` and the images.
    pub fn start(cluster: &Path, index: u8, kind: Kind) -> Result<Self> {
        let runtime = Path::new(env!("LAB_TOOLS")).with_file_name("containerd");
        ensure!(
            runtime.exists(),
            "containerd is missing: `cargo xtask test --long` installs it"
        );
        let (name, addresses) = (address::node_name(index), address::of_node(index));
        let (folder, address) = (cluster.join(&name), addresses.get(Family::V4));
        let pods = pod_subnet(index).get(Family::V4).to_string();
        write_configuration(&folder, &runtime, &pods, kind)?;

        let (cgroups, network) = (Cgroups::new()?, Machine::new(&name, addresses)?);
        let netns = network.netns();
        let link = format!(
            "link add {name} up type veth peer name eth0 netns {netns}
             route add {address} dev {name}
             route add {pods} via {address}"
        );
        output_of(Command::new("ip").args(["-batch", "-"]), &link)?;
        network.ip(&format!(
            "link set eth0 up
             address add {address} peer {API_SERVER} dev eth0
             route add default via {API_SERVER}"
        ))?;
        network.sysctl(&[("net/ipv4/ip_forward", "1")])?;

        let mut init = Command::new("sh");
        init.current_dir(&folder).arg("-ec").arg(format!(
            "{}exec nsenter --net={netns} unshare --mount --uts --ipc --pid --cgroup --fork \
             --mount-proc --kill-child --propagation=private \
             sh node.sh '{}' {name} {address} {kind:?}",
            cgroups.join(),
            runtime.display()
        ));
        Ok(Self {
            init: Daemon::spawn(&mut init, &folder.join("kubelet.log"))?,
            name,
            address,
            _cgroups: cgroups,
            network,
        })
    }

    /// Where the lab sees a file of the node's.
    pub fn path(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.init.pid()).into()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // The kernel clears a namespace in its own time, and the next node needs the name.
        let _ = self.network.ip("link delete eth0");
    }
}

fn write_configuration(folder: &Path, runtime: &Path, pods: &str, kind: Kind) -> Result<()> {
    fs::create_dir_all(folder.join("cni"))?;
    let lacks_controllers = kind == Kind::CgroupV2;
    let containerd = format!(
        r#"version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "localhost/workloads:lab"
        restrict_oom_score_adj = true
        disable_apparmor = true
        disable_cgroup = {lacks_controllers}
        cni = {{ bin_dir = "{}/usr/lib/cni", conf_dir = "{}/cni" }}"#,
        runtime.display(),
        folder.display(),
    );
    let cni = json!({ "cniVersion": "1.0.0", "name": "pods", "plugins": [{
        "type": "bridge",
        "bridge": "cni0",
        "isDefaultGateway": true,
        "hairpinMode": true,
        "ipam": { "type": "host-local", "subnet": pods },
    }] });
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": { "anonymous": { "enabled": true }, "webhook": { "enabled": false } },
        "authorization": { "mode": "AlwaysAllow" },
        "resolvConf": folder.join("resolvers"),
        "volumePluginDir": "/var/lib/plugins",
        "cgroupDriver": "cgroupfs",
        "cgroupsPerQOS": !lacks_controllers,
        "failCgroupV1": false,
        "failSwapOn": false,
        // The rest keeps it from changing, or judging, the machine.
        "protectKernelDefaults": true,
        "oomScoreAdj": 0,
        "enforceNodeAllocatable": [],
        "evictionHard": { "memory.available": "0%" },
        "localStorageCapacityIsolation": false,
        "imageGCHighThresholdPercent": 100,
        "makeIPTablesUtilChains": false,
    });
    for (name, content) in [
        ("node.sh", include_str!("node.sh").to_owned()),
        ("containerd.toml", containerd),
        ("cni/pods.conflist", cni.to_string()),
        ("kubelet.json", kubelet.to_string()),
        ("resolvers", format!("nameserver {API_SERVER}\n")),
    ] {
        fs::write(folder.join(name), content)?;
    }
    Ok(())
}
