//! Copies the product's handshakes for the models to include: as they are, and with a step taken out.

use std::{env, fs};

fn source(path: &str) -> String {
    let path = format!("../../crates/{path}");
    println!("cargo::rerun-if-changed={path}");
    fs::read_to_string(path).unwrap()
}

fn method<'a>(source: &'a str, name: &str) -> &'a str {
    let rest = &source[source.find(&format!("fn {name}(")).expect(name)..];
    rest.split_inclusive("\n    }\n").next().unwrap()
}

fn emit(name: &str, code: &str, cuts: &[(&str, &str, &str)]) {
    let folder = env::var("OUT_DIR").unwrap();
    fs::write(format!("{folder}/{name}_real.rs"), code).unwrap();
    for (variant, step, instead) in cuts {
        assert!(code.contains(step), "{name} no longer has `{step}`; update tests/models");
        fs::write(format!("{folder}/{name}_{variant}.rs"), code.replace(step, instead)).unwrap();
    }
}

fn main() {
    println!("cargo::rustc-cfg=loom");
    let mailbox = source("executor/src/mailbox.rs").replace("//!", "//");
    emit("mailbox", &mailbox, &[("no_look", "if self.has_mail()", "if false")]);
    for name in ["queue", "stream"] {
        let source = source(&format!("virtq/src/{name}.rs"));
        let methods = ["enable_notifications", "needs_interrupt"].map(|name| method(&source, name));
        let cuts = [
            ("no_fence", "fence(Ordering::SeqCst);", ""),
            ("no_look", "ring.has_available()", "false"),
        ];
        emit(name, &format!("impl Device {{ {} }}", methods.concat()), &cuts);
    }
}
