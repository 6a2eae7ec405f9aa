//! A cgroup for the node in each hierarchy, below this process's own, so that the kubelet never
//! sees the machine's.

use std::{
    fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};

const ROOT: &str = "/sys/fs/cgroup";

pub struct Cgroups(Vec<PathBuf>);

impl Cgroups {
    pub fn new() -> Result<Self> {
        ensure!(
            Path::new(ROOT).join("memory").is_dir(),
            "the kubelet's test needs a machine with cgroup v1"
        );
        let name = format!(
            "sluice-lab-{}",
            SystemTime::UNIX_EPOCH.elapsed()?.as_nanos()
        );
        let mut cgroups = Self(Vec::new());
        for line in fs::read_to_string("/proc/self/cgroup")?.lines() {
            let [_, controllers, own] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
                continue;
            };
            let hierarchy = match controllers.trim_start_matches("name=") {
                "" => "unified",
                named => named,
            };
            let parent = PathBuf::from(format!("{ROOT}/{hierarchy}{own}"));
            let child = parent.join(&name);
            fs::create_dir(&child).with_context(|| format!("making {}", child.display()))?;
            cgroups.0.push(child.clone());
            if hierarchy == "cpuset" {
                for file in ["cpuset.cpus", "cpuset.mems"] {
                    fs::write(child.join(file), fs::read(parent.join(file))?)?;
                }
            }
        }
        Ok(cgroups)
    }

    /// Lines by which a shell joins them.
    pub fn join(&self) -> String {
        let line = |cgroup: &PathBuf| format!("echo $$ >'{}/cgroup.procs'\n", cgroup.display());
        self.0.iter().map(line).collect()
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        for cgroup in &self.0 {
            if let Err(error) = lab::eventually("the node's processes end", || remove(cgroup)) {
                eprintln!("{} is left behind: {error:#}", cgroup.display());
            }
        }
    }
}

fn remove(cgroup: &Path) -> Result<()> {
    for entry in fs::read_dir(cgroup)? {
        let path = entry?.path();
        if path.is_dir() {
            remove(&path)?;
        }
    }
    Ok(fs::remove_dir(cgroup)?)
}
