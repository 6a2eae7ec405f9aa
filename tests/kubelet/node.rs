//! A node with a real kubelet, containerd and the bridge plugin. The lab's own network namespace
//! routes between the nodes.

use std::{
    fs,
    net::IpAddr,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use lab::{
    Daemon, Family, Machine,
    address::{self, API_SERVER, pod_subnet},
    output_of,
};
use serde_json::json;

use crate::{cgroups::Cgroups, guest};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// In namespaces.
    CgroupV1,
    /// In namespaces, and with no controllers, which the machine's own hierarchies hold.
    CgroupV2,
    /// In QEMU, on Linux 6.12 with cgroup v2.
    Guest,
}

pub struct Node {
    pub name: String,
    pub address: IpAddr,
    // The processes must end before their cgroups can go.
    pub init: Daemon,
    namespaces: Option<(Cgroups, Machine)>,
    _link: Link,
}

/// The lab's end of a node's link. The next node needs the name, and the kernel would clear a
/// namespace only in its own time.
struct Link(String);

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
        let script = format!("sh node.sh {} {name} {address} {kind:?}", runtime.display());
        let links = format!(
            "link set eth0 up
             address add {address} peer {API_SERVER} dev eth0
             route add default via {API_SERVER}"
        );

        let (mut init, namespaces) = if kind == Kind::Guest {
            ip(&format!("tuntap add {name} mode tap"))?;
            (
                guest::command(&folder, &runtime, &name, &links, &script)?,
                None,
            )
        } else {
            let (cgroups, network) = (Cgroups::new()?, Machine::new(&name, addresses)?);
            let netns = network.netns();
            ip(&format!(
                "link add {name} type veth peer name eth0 netns {netns}"
            ))?;
            network.ip(&links)?;
            network.sysctl(&[("net/ipv4/ip_forward", "1")])?;
            let mut init = Command::new("sh");
            init.arg("-ec").arg(format!(
                "{}exec nsenter --net={netns} unshare --mount --uts --ipc --pid --cgroup --fork \
                 --mount-proc --kill-child --propagation=private {script}",
                cgroups.join()
            ));
            (init, Some((cgroups, network)))
        };
        let link = Link(name.clone());
        ip(&format!(
            "link set {name} up
             route add {address} dev {name}
             route add {pods} via {address}"
        ))?;
        Ok(Self {
            init: Daemon::spawn(init.current_dir(&folder), &folder.join("kubelet.log"))?,
            name,
            address,
            namespaces,
            _link: link,
        })
    }

    /// The node's network namespace.
    pub fn network(&self) -> Result<&Machine> {
        let namespaces = self.namespaces.as_ref();
        Ok(&namespaces.context("the lab cannot enter a guest")?.1)
    }

    /// Where the lab sees a file of a node in namespaces.
    pub fn path(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.init.pid()).into()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // It fails if the kernel was first.
        let _ = ip(&format!("link delete {}", self.0));
    }
}

fn ip(lines: &str) -> Result<()> {
    output_of(Command::new("ip").args(["-batch", "-"]), lines).map(drop)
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
