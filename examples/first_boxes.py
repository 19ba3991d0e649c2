"""Find the elements of a page, with a model that is trained to locate and fits a CPU."""

from pathlib import Path

from constrained import detect, load_model

picture = Path(__file__).with_name("page.png")
[found] = detect(load_model("ibm-granite/granite-docling-258M"), [picture])

for label, box, score, text in zip(
    found.labels, found.xyxy, found.scores, found.texts, strict=True
):
    print(f"{label} at {box.round().tolist()}, score {score:.2f}: {text}")
for problem in found.problems:
    print(f"left out {problem.text}: {problem.message}")

Path("out").mkdir(exist_ok=True)
found.draw(picture).save("out/page.png")
print("Drawn to out/page.png")
