//! Finds modules that depend on each other in a circle.
//!
//! A module counts with all that is inside it, against its siblings. What a parent itself defines is open to its
//! children. Tests and the bodies of macros are not read.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use syn::visit::{self, Visit};
use syn::{Item, UseTree};

type Name = Vec<String>;

/// Fails if the crate whose first file is `root` has a circle.
pub fn check(root: &Path) -> Result<()> {
    let mut graph = Graph::default();
    graph.read(root, &root.with_file_name(""), &[])?;
    let tangle = graph.tangle();
    ensure!(tangle.is_empty(), "{}: these modules are in a circle: {}", root.display(), tangle.join(", "));
    Ok(())
}

#[derive(Default)]
struct Graph {
    modules: BTreeSet<Name>,
    /// What each imported name stands for.
    imports: BTreeMap<Name, Name>,
    /// Each module, with a path that it names.
    uses: BTreeSet<(Name, Name)>,
}

impl Graph {
    fn read(&mut self, file: &Path, folder: &Path, module: &[String]) -> Result<()> {
        let source = fs::read_to_string(file).with_context(|| file.display().to_string())?;
        for child in self.add(module, &source)? {
            let inside: PathBuf = folder.join(&child);
            let file = Some(inside.join("mod.rs")).filter(|file| file.exists()).unwrap_or(inside.with_extension("rs"));
            self.read(&file, &inside, &[module, &[child]].concat())?;
        }
        Ok(())
    }

    /// Returns the children that have files of their own.
    fn add(&mut self, module: &[String], source: &str) -> Result<Vec<String>> {
        self.modules.insert(module.to_vec());
        let (mut reader, mut children) = (Reader { graph: self, module }, Vec::new());
        for item in syn::parse_file(source)?.items {
            match item {
                Item::Mod(child) if child.content.is_none() && child.ident != "tests" => {
                    children.push(child.ident.to_string());
                }
                Item::Mod(_) => {}
                item => reader.visit_item(&item),
            }
        }
        Ok(children)
    }

    /// The module that defines what `path` names.
    fn home(&self, path: &[String]) -> Name {
        let depth = (1..=path.len()).take_while(|&len| self.modules.contains(&path[..len])).count();
        match path.get(..=depth).and_then(|name| self.imports.get(name).filter(|origin| *origin != name)) {
            Some(origin) => self.home(&[origin, &path[depth + 1..]].concat()),
            None => path[..depth].to_vec(),
        }
    }

    /// The dependencies that are left once all that lead nowhere, or come from nowhere, are gone.
    fn tangle(&self) -> Vec<String> {
        let between_siblings = |(from, path): &(Name, Name)| {
            let to = self.home(path);
            let fork = from.iter().zip(&to).position(|(ours, theirs)| ours != theirs)?;
            Some((from[..=fork].join("::"), to[..=fork].join("::")))
        };
        let mut edges: BTreeSet<_> = self.uses.iter().filter_map(between_siblings).collect();
        loop {
            let (users, used): (BTreeSet<_>, BTreeSet<_>) = edges.iter().cloned().unzip();
            if users == used {
                return edges.iter().map(|(from, to)| format!("{from} uses {to}")).collect();
            }
            edges.retain(|(from, to)| used.contains(from) && users.contains(to));
        }
    }
}

struct Reader<'a> {
    graph: &'a mut Graph,
    module: &'a [String],
}

impl Reader<'_> {
    /// Notes a path as it is written, and returns it as seen from the crate's root.
    fn note(&mut self, written: &[String]) -> Name {
        let mut path = self.module.to_vec();
        for segment in written {
            match segment.as_str() {
                "crate" => path.clear(),
                "super" => drop(path.pop()),
                "self" => {}
                _ => path.push(segment.clone()),
            }
        }
        self.graph.uses.insert((self.module.to_vec(), path.clone()));
        path
    }

    fn import(&mut self, tree: &UseTree, prefix: &[String]) {
        let longer = |segment: &syn::Ident| [prefix, &[segment.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.import(&path.tree, &longer(&path.ident)),
            UseTree::Group(group) => group.items.iter().for_each(|tree| self.import(tree, prefix)),
            UseTree::Glob(_) => drop(self.note(prefix)),
            UseTree::Rename(rename) => drop(self.note(&longer(&rename.ident))),
            UseTree::Name(name) => {
                let origin = self.note(&longer(&name.ident));
                self.graph.imports.insert([self.module, &[name.ident.to_string()]].concat(), origin);
            }
        }
    }
}

impl Visit<'_> for Reader<'_> {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.import(&item.tree, &[]);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let written: Name = path.segments.iter().map(|segment| segment.ident.to_string()).collect();
        if written.len() > 1 && ["crate", "super"].contains(&written[0].as_str()) {
            self.note(&written);
        }
        visit::visit_path(self, path);
    }

    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

#[cfg(test)]
mod tests {
    use super::Graph;

    #[test]
    fn a_circle_is_found_through_a_child_and_a_re_export() {
        let tangle = |last: &str| {
            let mut graph = Graph::default();
            let files = [("", "pub use a::A;"), ("a", ""), ("a c", "use crate::b::{B, f};"), ("b", last)];
            for (module, source) in files {
                graph.add(&Vec::from_iter(module.split_whitespace().map(String::from)), source).unwrap();
            }
            graph.tangle()
        };
        assert_eq!(tangle("fn f() { crate::A::new(); }"), ["a uses b", "b uses a"]);
        assert!(tangle("use crate::Other;").is_empty());
    }
}
