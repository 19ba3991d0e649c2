"""One picture and one prompt, without and with the grammar.

SmolVLM is not trained to locate. The grammar makes its answer valid, not accurate.
"""

from pathlib import Path

from constrained import detect, generate, load_model, parse_boxes

picture, labels = Path(__file__).with_name("house.png"), ["house"]
prompt = "Find the house. Answer like this: <ref>dog</ref><box><120><340><560><780></box>"
# The picture is small, so it need not be cut into tiles.
options = {"do_image_splitting": False}
model = load_model("HuggingFaceTB/SmolVLM-256M-Instruct", processor_options=options)

[free] = generate(model, [prompt], None, images=[picture], max_tokens=60)
print(f"Without the grammar:\n  {free.text!r}")
print(f"  valid boxes: {len(parse_boxes(free))}")

[found] = detect(model, [picture], labels=labels, prompt=prompt, max_boxes=3, max_tokens=120)
print(f"With the grammar:\n  {found.text!r}\n  valid boxes: {len(found)}")
for label, box, score in zip(found.labels, found.xyxy, found.scores, strict=True):
    print(f"  {label}: {box.round().tolist()}, score {score:.2g}")
for problem in found.problems:
    print(f"  left out {problem.text}: {problem.message}")

Path("out").mkdir(exist_ok=True)
found.draw(picture).save("out/house.png")
print("Drawn to out/house.png. SmolVLM is not trained to locate, and may just copy the example.")
