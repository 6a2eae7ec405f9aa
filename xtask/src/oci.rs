//! Container images of one layer, made with no container engine. The tests include this file too.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

const MEDIA_TYPE: &str = "application/vnd.oci.image";

pub struct Image<'a> {
    pub repository: &'a str,
    pub tag: &'a str,
    /// As Go names it.
    pub architecture: &'a str,
    pub entrypoint: &'a [&'a str],
    /// The folder that holds the image's files.
    pub root: &'a Path,
}

impl Image<'_> {
    /// Writes an OCI archive that `docker load` reads as well. The same files give the same bytes.
    pub fn write(&self, archive: &Path) -> Result<()> {
        let layout = archive.with_extension("layout");
        fs::create_dir_all(layout.join("blobs/sha256"))?;
        let draft = layout.join("blob");
        let add_draft = |kind: &str| -> Result<Value> {
            let (digest, size) = (sha256(&draft)?, fs::metadata(&draft)?.len());
            fs::rename(&draft, layout.join("blobs/sha256").join(&digest))?;
            Ok(json!({
                "mediaType": format!("{MEDIA_TYPE}.{kind}"),
                "digest": format!("sha256:{digest}"),
                "size": size,
            }))
        };
        let add_json = |kind, content: Value| {
            fs::write(&draft, content.to_string())?;
            add_draft(kind)
        };

        pack(self.root, &draft)?;
        let layer = add_draft("layer.v1.tar")?;
        let config = json!({
            "os": "linux",
            "architecture": self.architecture,
            "config": { "Entrypoint": self.entrypoint, "Env": ["PATH=/usr/local/bin"] },
            "rootfs": { "type": "layers", "diff_ids": [layer["digest"]] },
        });
        let config = add_json("config.v1+json", config)?;
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": format!("{MEDIA_TYPE}.manifest.v1+json"),
            "config": config,
            "layers": [layer],
        });
        let mut manifest = add_json("manifest.v1+json", manifest)?;
        let name = format!("{}:{}", self.repository, self.tag);
        manifest["annotations"] = json!({
            "org.opencontainers.image.ref.name": self.tag,
            "io.containerd.image.name": name,
        });

        let path_of = |blob: &Value| {
            let digest = blob["digest"].as_str().unwrap_or_default();
            format!("blobs/{}", digest.replace(':', "/"))
        };
        let for_docker = json!([{ "Config": path_of(&config), "RepoTags": [name], "Layers": [path_of(&layer)] }]);
        let index = json!({ "schemaVersion": 2, "manifests": [manifest] });
        for (name, content) in [
            ("oci-layout", json!({ "imageLayoutVersion": "1.0.0" })),
            ("index.json", index),
            ("manifest.json", for_docker),
        ] {
            fs::write(layout.join(name), content.to_string())?;
        }
        pack(&layout, archive)?;
        Ok(fs::remove_dir_all(layout)?)
    }
}

/// Archives what `folder` holds, with no trace of who made it or when. The name's ending says
/// whether to compress.
pub fn pack(folder: &Path, archive: &Path) -> Result<()> {
    let mut entries: Vec<_> = fs::read_dir(folder)?
        .map(|entry| Ok(entry?.file_name()))
        .collect::<Result<_>>()?;
    entries.sort();
    let status = Command::new("tar")
        .args(["--create", "--auto-compress", "--sort=name", "--mtime=@0"])
        .args(["--owner=0", "--group=0", "--numeric-owner"])
        .args(["--mode=u=rwX,go=rX", "--file"])
        .arg(archive)
        .arg("--directory")
        .arg(folder)
        .args(entries)
        .status()
        .context("running tar")?;
    ensure!(status.success(), "packing {}: {status}", folder.display());
    Ok(())
}

pub fn sha256(file: &Path) -> Result<String> {
    let output = Command::new("sha256sum").arg(file).output()?;
    let line = String::from_utf8(output.stdout)?;
    let (digest, _) = line
        .split_once(' ')
        .with_context(|| format!("sha256sum cannot read {}", file.display()))?;
    Ok(digest.to_owned())
}
