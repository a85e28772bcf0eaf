fn main() {
    println!("cargo::rustc-cfg=limitry_loom");
    println!("cargo::rerun-if-changed=build.rs");
}
