"""Write the images and the video of docs/postprocessing.md, from scikit-image's photographs."""

from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data

from mmground.pictures.videos import video_writer

if __name__ == "__main__":
    Image.fromarray(data.astronaut()).save("astronaut.png")
    Image.fromarray(data.coffee()).save("coffee.png")
    Image.fromarray(np.tile(data.coins(), (4, 4))).save("coins.png")  # 16 times 24 coins
    photographs = (Image.fromarray(each) for each in (data.astronaut(), data.coffee(), data.chelsea()))
    strip = np.hstack([each.resize((each.width * 320 // each.height, 320)) for each in photographs])
    with video_writer(Path("pan.mp4"), 10) as add:  # a camera that pans along the three
        for left in range(0, strip.shape[1] - 720, 24):
            add(strip[:, left : left + 720])
